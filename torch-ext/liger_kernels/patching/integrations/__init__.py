"""One file for each seam with another library. None imports that library until the program is using it."""
