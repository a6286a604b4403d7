// Stands in for libcuda and libcudart: two H100s whose memory is the host's.
//
// This file keeps the books: memory, streams, events and captures. Work goes to Python, through
// the hooks, and is done at once. Nothing else calls Python: torch holds its own locks around
// these functions, and would deadlock with the interpreter's.
#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <math.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define DEVICES 2
#define MEMORY (80ll << 30)
#define CONTEXT (512ll << 20)
#define MOST_PROCESSES 1024
#define ADDRESS_SPACE (1ull << 42)
#define HEADER 4096
#define SUCCEEDS(name) int name##_stub(void) __asm__(#name); int name##_stub(void) { return 0; }

struct {
  int (*load)(const void *image, const char *path);
  int (*launch)(int module, unsigned x, unsigned y, unsigned z, void **arguments, void *stream);
  int (*copy)(void *target, const void *source, size_t size, void *stream);
  int (*replay)(void *graph, void *stream);
  int (*library)(const char *name, void **tensors, double *numbers, void ***results);
} stand_in_hooks;

static __thread int device;
static __thread int last_error;
static int in_use[DEVICES];
int stand_in_lasting_error;  // What a kernel's failure leaves. Every later call returns it.

static int fail(int error) { return last_error = error; }
cudaError_t cudaPeekAtLastError(void) { return stand_in_lasting_error ?: last_error; }
cudaError_t cudaGetLastError(void) { int error = cudaPeekAtLastError(); last_error = 0; return error; }
CUresult cuGetErrorString(CUresult error, const char **text) { *text = cudaGetErrorString((int)error); return 0; }

// Processes share the devices through a ledger, in the file that CUDA_STAND_IN_LEDGER names. Each
// has a row with the memory that it holds, which counts for as long as it lives.

static struct Row { atomic_int process; atomic_llong bytes[DEVICES]; } *ledger, *own_row;

static int is_alive(int process) { return process && !kill(process, 0); }

static long long held_by_all(void) {
  if (!ledger) {
    int file = open(getenv("CUDA_STAND_IN_LEDGER"), O_RDWR | O_CREAT, 0600);
    if (ftruncate(file, MOST_PROCESSES * sizeof *ledger)) abort();
    ledger = mmap(NULL, MOST_PROCESSES * sizeof *ledger, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
  }
  long long total = 0;
  for (struct Row *row = ledger; row < ledger + MOST_PROCESSES; row++) {
    int process = row->process;
    if (is_alive(process)) total += row->bytes[device];
    else if (!own_row && atomic_compare_exchange_strong(&row->process, &process, getpid()))
      memset((own_row = row)->bytes, 0, sizeof row->bytes);
  }
  return total;
}

static int take(long long bytes) {
  if (held_by_all() + bytes > MEMORY) return fail(cudaErrorMemoryAllocation);
  own_row->bytes[device] += bytes;
  return 0;
}

static int need_context(void) {
  if (stand_in_lasting_error || in_use[device]) return stand_in_lasting_error;
  if (getenv("CUDA_STAND_IN_EXCLUSIVE") && held_by_all()) return fail(cudaErrorDevicesUnavailable);
  int error = take(CONTEXT);
  in_use[device] = !error;
  return error;
}

// Devices. The runtime and the driver number their attributes alike.

static int attribute(int name) {
  switch (name) {
    case cudaDevAttrComputeCapabilityMajor: return 9;
    case cudaDevAttrMultiProcessorCount: return 132;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxThreadsPerBlock: return 1024;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
    case cudaDevAttrMaxRegistersPerBlock: case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return 227 << 10;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return 228 << 10;
    case cudaDevAttrClockRate: case cudaDevAttrMemoryClockRate: return 2000000;
    case cudaDevAttrGlobalMemoryBusWidth: return 5120;
    default: return 0;
  }
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int index) {
  *properties = (struct cudaDeviceProp){
      .name = "NVIDIA H100 stand-in",
      .major = attribute(cudaDevAttrComputeCapabilityMajor),
      .multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount),
      .warpSize = attribute(cudaDevAttrWarpSize),
      .maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock),
      .maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor),
      .regsPerBlock = attribute(cudaDevAttrMaxRegistersPerBlock),
      .regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerMultiprocessor),
      .sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock),
      .sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
      .sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
      .memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth),
      .maxBlocksPerMultiProcessor = 32,
      .maxThreadsDim = {1024, 1024, 64},
      .maxGridSize = {INT32_MAX, 65535, 65535},
      .totalGlobalMem = MEMORY,
      .l2CacheSize = 1 << 16,  // Autotuning overwrites this much before each timing.
  };
  return 0;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr name, int index) { *value = attribute(name); return 0; }
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute name, CUdevice index) { *value = attribute(name); return 0; }
cudaError_t cudaGetDeviceCount(int *count) { *count = DEVICES; return 0; }
CUresult cuDeviceGetCount(int *count) { *count = DEVICES; return 0; }
cudaError_t cudaGetDevice(int *index) { *index = device; return 0; }
CUresult cuCtxGetDevice(CUdevice *index) { *index = device; return 0; }
CUresult cuDeviceGet(CUdevice *handle, int index) { *handle = index; return 0; }
CUresult cuCtxGetCurrent(CUcontext *context) { *context = (CUcontext)&in_use[device]; return 0; }
CUresult cuCtxGetLimit(size_t *value, CUlimit limit) { *value = 1 << 30; return 0; }
cudaError_t cudaDriverGetVersion(int *version) { *version = CUDA_VERSION; return 0; }
cudaError_t cudaRuntimeGetVersion(int *version) { *version = CUDA_VERSION; return 0; }
CUresult cuDriverGetVersion(int *version) {
  const char *given = getenv("CUDA_STAND_IN_DRIVER");
  *version = given ? atoi(given) : CUDA_VERSION;
  return 0;
}
cudaError_t cudaDeviceCanAccessPeer(int *can, int from, int to) { *can = 0; return 0; }
CUresult cuDevicePrimaryCtxGetState(CUdevice index, unsigned *flags, int *active) { *active = in_use[index]; return 0; }

cudaError_t cudaSetDevice(int index) {
  if (index < 0 || index >= DEVICES) return fail(cudaErrorInvalidDevice);
  device = index;
  return need_context();
}

static int unsupported(void) { return CUDA_ERROR_NOT_SUPPORTED; }

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
    unsigned long long flags, enum cudaDriverEntryPointQueryResult *result) {
  *function = dlsym(RTLD_DEFAULT, name) ?: (void *)unsupported;
  if (result) *result = cudaDriverEntryPointSuccess;
  return 0;
}

// Memory. No address is given out twice, and freed memory reads as zeros.

static char *spaces[DEVICES];
static atomic_size_t used[DEVICES];

__attribute__((constructor)) static void reserve(void) {
  for (int index = 0; index < DEVICES; index++)
    spaces[index] = mmap(NULL, ADDRESS_SPACE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

char *stand_in_memory(int index, size_t *size) { *size = used[index]; return spaces[index]; }

static int is_on_device(const void *pointer) {
  for (int index = 0; index < DEVICES; index++)
    if ((uintptr_t)pointer - (uintptr_t)spaces[index] < used[index]) return 1;
  return 0;
}

struct Header { size_t extent, size; int device; };

cudaError_t cudaMalloc(void **pointer, size_t size) {
  int error = need_context() ?: take(size);
  if (error) return error;
  struct Header header = {(size / HEADER + 2) * HEADER, size, device};
  char *block = spaces[device] + atomic_fetch_add(&used[device], header.extent);
  if (mprotect(block, header.extent, PROT_READ | PROT_WRITE)) abort();
  *(struct Header *)block = header;
  *pointer = block + HEADER;
  return 0;
}

cudaError_t cudaFree(void *pointer) {
  if (!pointer) return need_context();
  struct Header *header = (struct Header *)((char *)pointer - HEADER);
  own_row->bytes[header->device] -= header->size;
  madvise(header, header->extent, MADV_DONTNEED);
  return 0;
}

// The driver's own allocator. A capture does not record these, so only eager use is simulated.
cudaError_t cudaMallocAsync(void **pointer, size_t size, cudaStream_t stream) { return cudaMalloc(pointer, size); }
cudaError_t cudaFreeAsync(void *pointer, cudaStream_t stream) { return cudaFree(pointer); }
cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t pool, enum cudaMemPoolAttr name, void *value) { *(uint64_t *)value = 0; return 0; }
SUCCEEDS(cudaDeviceGetDefaultMemPool) SUCCEEDS(cudaMemPoolSetAttribute) SUCCEEDS(cudaMemPoolTrimTo)

CUresult cuMemAlloc(CUdeviceptr *pointer, size_t size) { return (int)cudaMalloc((void **)pointer, size); }
CUresult cuMemFree(CUdeviceptr pointer) { return (int)cudaFree((void *)pointer); }

cudaError_t cudaHostAlloc(void **pointer, size_t size, unsigned flags) { *pointer = malloc(size); return 0; }
cudaError_t cudaFreeHost(void *pointer) { free(pointer); return 0; }

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
  int error = need_context();
  *available = (*total = MEMORY) - held_by_all();
  return error;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *found, const void *pointer) {
  *found = (struct cudaPointerAttributes){.type = is_on_device(pointer) ? cudaMemoryTypeDevice : 0};
  return 0;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute name, CUdeviceptr pointer) {
  if (name == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) *(unsigned *)value = CU_MEMORYTYPE_DEVICE;
  if (name == CU_POINTER_ATTRIBUTE_DEVICE_POINTER) *(CUdeviceptr *)value = pointer;
  return is_on_device((void *)pointer) ? 0 : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *names, void **values, CUdeviceptr pointer) {
  for (unsigned index = 0; index < count; index++) cuPointerGetAttribute(values[index], names[index], pointer);
  return 0;
}

// Streams and events. A stream that was put to sleep counts as busy until the host waits for it,
// and so does whatever is ordered after it. That shows who waits for whom.

struct CUstream_st { long busy_in; cudaGraph_t capture; int is_spoiled; };
struct CUevent_st { long busy_in; long time; };

static struct CUstream_st default_streams[DEVICES];
static atomic_long period = 1;
atomic_long stand_in_clock, stand_in_waits;
static __thread cudaStream_t capturing_here;

static cudaStream_t resolve(cudaStream_t stream) { return stream ?: &default_streams[device]; }
void stand_in_sleep(cudaStream_t stream) { resolve(stream)->busy_in = period; }
cudaGraph_t stand_in_capture(cudaStream_t stream) { return resolve(stream)->capture; }

static int host_waits(long busy_in) {
  if (capturing_here) {
    capturing_here->is_spoiled = 1;
    return fail(cudaErrorStreamCaptureUnsupported);
  }
  stand_in_waits++;
  if (busy_in == period) period++;
  return stand_in_lasting_error;
}

cudaError_t cudaStreamCreate(cudaStream_t *stream) { *stream = calloc(1, sizeof **stream); return 0; }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) { return cudaStreamCreate(stream); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) { return cudaStreamCreate(stream); }
CUresult cuStreamCreate(CUstream *stream, unsigned flags) { return (int)cudaStreamCreate(stream); }
cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { *least = 0; *greatest = -5; return 0; }
cudaError_t cudaStreamGetPriority(cudaStream_t stream, int *priority) { *priority = 0; return 0; }
cudaError_t cudaStreamQuery(cudaStream_t stream) { return resolve(stream)->busy_in == period ? cudaErrorNotReady : 0; }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return host_waits(resolve(stream)->busy_in); }
cudaError_t cudaDeviceSynchronize(void) { return host_waits(period); }

cudaError_t cudaEventCreate(cudaEvent_t *event) { *event = calloc(1, sizeof **event); return 0; }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) { return cudaEventCreate(event); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { free(event); return 0; }
cudaError_t cudaEventQuery(cudaEvent_t event) { return event->busy_in == period ? cudaErrorNotReady : 0; }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return host_waits(event->busy_in); }
cudaError_t cudaEventElapsedTime(float *ms, cudaEvent_t start, cudaEvent_t end) { *ms = end->time - start->time; return 0; }
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) { return cudaEventRecord(event, stream); }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  *event = (struct CUevent_st){resolve(stream)->busy_in, stand_in_clock};
  return 0;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  if (event->busy_in == period) stand_in_sleep(stream);
  return 0;
}

// Captures. A graph is only a name here; Python keeps its work.

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
  if (!stream || stream->capture) return fail(cudaErrorIllegalState);
  *stream = (struct CUstream_st){.capture = malloc(1)};
  capturing_here = stream;
  return 0;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
  if (stream != capturing_here) return fail(cudaErrorStreamCaptureWrongThread);
  *graph = stream->is_spoiled ? NULL : stream->capture;
  *stream = (struct CUstream_st){0};
  capturing_here = NULL;
  return *graph ? 0 : fail(cudaErrorStreamCaptureInvalidated);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
  stream = resolve(stream);
  *status = stream->is_spoiled ? cudaStreamCaptureStatusInvalidated
          : stream->capture    ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return 0;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id,
    cudaGraph_t *graph, const cudaGraphNode_t **nodes, const cudaGraphEdgeData **edges, size_t *count) {
  if (id) *id = (uintptr_t)stand_in_capture(stream);
  if (graph) *graph = stand_in_capture(stream);
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) { *count = 1; return 0; }
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *ready, cudaGraph_t graph, unsigned long long flags) { *ready = (cudaGraphExec_t)graph; return 0; }
cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) { return stand_in_hooks.replay(graph, stream) ? fail(cudaErrorLaunchFailure) : 0; }

// Copies and kernels.

cudaError_t cudaMemcpyAsync(void *target, const void *source, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream) {
  if (stand_in_capture(stream)) return stand_in_hooks.copy(target, source, size, stream);
  memmove(target, source, size);
  return stand_in_lasting_error;
}

cudaError_t cudaMemcpy(void *target, const void *source, size_t size, enum cudaMemcpyKind kind) {
  return cudaStreamSynchronize(NULL) ?: cudaMemcpyAsync(target, source, size, kind, NULL);
}

cudaError_t cudaMemset(void *target, int value, size_t size) { memset(target, value, size); return 0; }

struct CUmod_st { int number; int device; };

static CUresult load(CUmodule *module, const void *image, const char *path) {
  *module = malloc(sizeof **module);
  **module = (struct CUmod_st){stand_in_hooks.load(image, path), device};
  return (*module)->number < 0 ? CUDA_ERROR_INVALID_IMAGE : 0;
}

CUresult cuModuleLoad(CUmodule *module, const char *path) { return load(module, NULL, path); }
CUresult cuModuleLoadData(CUmodule *module, const void *image) { return load(module, image, NULL); }
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) { *function = (CUfunction)module; return 0; }

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute name, CUfunction function) {
  *value = name == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : name == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0;
  return 0;
}

CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned threads_x, unsigned threads_y,
    unsigned threads_z, unsigned shared, CUstream stream, void **arguments, void **extra) {
  CUmodule module = (CUmodule)function;
  if (stand_in_lasting_error) return stand_in_lasting_error;
  if (module->device != device) return CUDA_ERROR_INVALID_HANDLE;
  return stand_in_hooks.launch(module->number, x, y, z, arguments, stream) ? CUDA_ERROR_LAUNCH_FAILED : 0;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *how, CUfunction function, void **arguments, void **extra) {
  return cuLaunchKernel(function, how->gridDimX, how->gridDimY, how->gridDimZ, 0, 0, 0, 0, how->hStream, arguments, extra);
}

// torch's own kernels can't run here. One that no CPU twin replaced must fail, not do nothing.
#define UNSUPPORTED(name) int name##_stub(void) __asm__(#name); int name##_stub(void) { return fail(unsupported()); }
UNSUPPORTED(cudaLaunchKernel) UNSUPPORTED(cudaLaunchKernelExC) UNSUPPORTED(__cudaLaunchKernel)
UNSUPPORTED(cuTensorMapEncodeTiled) UNSUPPORTED(cuTensorMapEncodeIm2col) UNSUPPORTED(cuOccupancyMaxActiveClusters)

SUCCEEDS(cuInit) SUCCEEDS(cuCtxSetCurrent) SUCCEEDS(cuCtxSetLimit) SUCCEEDS(cuDevicePrimaryCtxRetain)
SUCCEEDS(cuFuncSetAttribute) SUCCEEDS(cuFuncSetCacheConfig) SUCCEEDS(cuModuleUnload) SUCCEEDS(cudaStreamDestroy)
SUCCEEDS(cudaGraphDestroy) SUCCEEDS(cudaGraphExecDestroy) SUCCEEDS(cudaThreadExchangeStreamCaptureMode)
SUCCEEDS(cudaHostRegister) SUCCEEDS(cudaHostUnregister)
SUCCEEDS(__cudaRegisterFatBinary) SUCCEEDS(__cudaRegisterFatBinaryEnd) SUCCEEDS(__cudaRegisterFunction)
SUCCEEDS(__cudaRegisterVar) SUCCEEDS(__cudaUnregisterFatBinary) SUCCEEDS(__cudaGetKernel)
SUCCEEDS(__cudaPushCallConfiguration) SUCCEEDS(__cudaPopCallConfiguration)

// A compiled library calls these past torch's dispatcher, so the twins would not get them.

typedef void *Tensor;

int aoti_torch_cuda_mm_out(Tensor out, Tensor left, Tensor right) {
  return stand_in_hooks.library("mm", (Tensor[]){out, left, right}, NULL, NULL);
}

int aoti_torch_cuda_bmm_out(Tensor out, Tensor left, Tensor right) {
  return stand_in_hooks.library("bmm", (Tensor[]){out, left, right}, NULL, NULL);
}

int aoti_torch_cuda_addmm_out(Tensor out, Tensor bias, Tensor left, Tensor right, double beta, double alpha) {
  return stand_in_hooks.library("addmm", (Tensor[]){out, bias, left, right}, (double[]){beta, alpha}, NULL);
}

// Inductor leaves these two to torch if their numbers are complex.

int aoti_torch_cuda_cat(Tensor *parts, int64_t count, int64_t axis, Tensor *joined) {
  return stand_in_hooks.library("cat", parts, (double[]){count, axis}, (Tensor *[]){joined});
}

int aoti_torch_cuda_mul_Tensor(Tensor left, Tensor right, Tensor *product) {
  return stand_in_hooks.library("mul", (Tensor[]){left, right}, NULL, (Tensor *[]){product});
}

#define ATTENTION(kind, bias, statistics, ...) stand_in_hooks.library(kind, (Tensor[]){query, key, value, bias}, \
    (double[]){statistics, causal, scale ? *scale : NAN}, (Tensor *[]){__VA_ARGS__, NULL})

int aoti_torch_cuda__scaled_dot_product_flash_attention(Tensor query, Tensor key, Tensor value, double dropout,
    int causal, int debug, double *scale, Tensor *a, Tensor *b, Tensor *c, Tensor *d, int64_t *m, int64_t *n, Tensor *e, Tensor *f, Tensor *g) {
  return ATTENTION("flash", NULL, 0, a, b, c, d, NULL, NULL, e, f, g);
}

int aoti_torch_cuda__scaled_dot_product_cudnn_attention(Tensor query, Tensor key, Tensor value, Tensor *bias, int statistics, double dropout,
    int causal, int debug, double *scale, Tensor *a, Tensor *b, Tensor *c, Tensor *d, int64_t *m, int64_t *n, Tensor *e, Tensor *f, Tensor *g) {
  return ATTENTION("cudnn", bias ? *bias : NULL, statistics, a, b, c, d, NULL, NULL, e, f, g);
}

int aoti_torch_cuda__scaled_dot_product_efficient_attention(Tensor query, Tensor key, Tensor value, Tensor *bias, int statistics,
    double dropout, int causal, double *scale, Tensor *a, Tensor *b, Tensor *c, Tensor *d) {
  return ATTENTION("efficient", bias ? *bias : NULL, statistics, a, b, c, d);
}
