// Stand-ins for what triton-ascend's generated launcher uses of CANN, ATen and torch_npu. They run nothing, and tell
// the `Card` of card.py what they were asked. Only the names are the real ones, not the layouts or the numbers.
#include <Python.h>

#include <cstdint>
#include <cstring>

template <class... Values>
static int tell(const char* method, const char* format, Values... values) {
  PyObject* torch_npu = PyImport_ImportModule("torch_npu");
  PyObject* card = PyObject_GetAttrString(torch_npu, "npu");
  Py_XDECREF(PyObject_CallMethod(card, method, format, values...));
  Py_DECREF(card);
  Py_DECREF(torch_npu);
  return 0;
}

// CANN's runtime

using rtError_t = int;
using rtStream_t = void*;
enum { RT_ERROR_NONE };

static rtError_t rtGetC2cCtrlAddr(uint64_t*, uint32_t*) { return RT_ERROR_NONE; }
static rtError_t rtStreamSynchronize(rtStream_t stream) { return tell("on_synchronize", "(K)", stream); }
static rtError_t rtKernelLaunch(const void* function, uint32_t blocks, void* data, size_t size, void*, rtStream_t stream) {
  return tell("on_kernel", "(KIKN)", function, blocks, stream, PyBytes_FromStringAndSize((char*)data, size));
}

// ATen, and torch_npu's task queue

namespace at {
enum { kPrivateUse1, kByte };
struct TensorOptions {
  TensorOptions device(int) { return *this; }
  TensorOptions dtype(int) { return *this; }
};
}  // namespace at

namespace at_npu::native {
struct OpCommand {
  OpCommand& Name(const char* name) {
    tell("on_task", "(s)", name);
    return *this;
  }
  template <class Handler>
  OpCommand& SetCustomHandler(Handler handler) {
    handler();
    return *this;
  }
  void Run() {}
};
}  // namespace at_npu::native

// CANN's profiler

enum {
  MSPROF_REPORT_NODE_LEVEL,
  MSPROF_REPORT_NODE_LAUNCH_TYPE,
  MSPROF_REPORT_NODE_BASIC_INFO_TYPE,
  MSPROF_REPORT_NODE_CONTEXT_ID_INFO_TYPE,
  MSPROF_REPORT_NODE_TENSOR_INFO_TYPE,
  MSPROF_GE_TASK_TYPE_AIV,
  MSPROF_GE_TENSOR_TYPE_INPUT,
  MSPROF_GE_TENSOR_TYPE_OUTPUT,
  MSPROF_GE_TENSOR_DATA_NUM = 5,
  MSPROF_GE_TENSOR_DATA_SHAPE_LEN = 3,
  MSPROF_ADDTIONAL_INFO_DATA_LENGTH = 512,
};

struct MsprofCommandHandle { uint64_t type, profSwitch; };
struct Report { uint64_t level, magicNumber, type, threadId, timeStamp; };
struct MsprofApi : Report { uint64_t reserve, beginTime, endTime, itemId; };
struct MsprofCompactInfo : Report { struct { struct { uint64_t opName, opType, taskType, blockDim; } nodeBasicInfo; } data; };
struct MsprofAdditionalInfo : Report { char data[MSPROF_ADDTIONAL_INFO_DATA_LENGTH]; };
struct MsprofContextIdInfo { uint64_t opName, ctxIdNum, ctxIds[1]; };
struct MsprofTensorInfo {
  uint64_t opName, tensorNum;
  struct { uint64_t tensorType, format, dataType, shape[MSPROF_GE_TENSOR_DATA_SHAPE_LEN]; } tensorData[MSPROF_GE_TENSOR_DATA_NUM];
};

static int (*profiler_listener)(unsigned, void*, unsigned);

extern "C" {
unsigned long MsprofSysCycleTime() { return 0; }
uint64_t MsprofGetHashId(const char*, size_t) { return 0; }
int MsprofReportApi(unsigned, const MsprofApi*) { return 0; }
int MsprofReportCompactInfo(unsigned, void*, size_t) { return 0; }

int MsprofReportAdditionalInfo(unsigned, void* report, size_t) {
  auto tensors = (MsprofTensorInfo*)((MsprofAdditionalInfo*)report)->data;
  for (uint64_t i = 0; i < tensors->tensorNum; i++) {
    uint64_t* shape = tensors->tensorData[i].shape;
    tell("on_profiled_tensor", "(KKK)", shape[0], shape[1], shape[2]);
  }
  return 0;
}

int MsprofRegisterCallback(unsigned, int (*listener)(unsigned, void*, unsigned)) {
  profiler_listener = listener;
  return 0;
}

// For the tests: the command that starts the profiler, with or without the switch for tensors' shapes.
void profile_shapes(int on) {
  MsprofCommandHandle start = {1, on ? 2u : 0u};
  profiler_listener(1, &start, sizeof start);
}
}
