// Stands in for the CUDA driver, the CUDA runtime and cuBLAS, in LD_PRELOAD.
//
// There are two devices. Their memory is the host's, and an address is never used twice, so a use
// after cudaFree is always seen. Work runs as it is enqueued, or is recorded if its stream is being
// captured. Copies are done here; arithmetic is done by Python, which knows each job by a number.
//
// Each call that matters adds a line to a log. One that CUDA would refuse, or that would corrupt
// memory, adds a line that starts with "fault". The rules of capture are those of the CUDA runtime's
// reference for cudaThreadExchangeStreamCaptureMode. A function that is missing here is the real
// runtime's, which fails.

#define _GNU_SOURCE
#include <cuda.h>
#include <driver_types.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { DEVICES = 2, PAGE = 2 << 20, MOST_POINTERS = 4 };
static const size_t DEVICE_BYTES = (size_t)1 << 40;

typedef struct Work {
  const char *name;
  const void *pointers[MOST_POINTERS];  // that it uses. A copy has its target and then its source.
  size_t bytes;                         // to copy, or to fill if there is no source
  int fill;
  long job;  // of Python's, or 0
  struct Work *next;
} Work;

struct CUgraph_st {
  Work *first, *last;
  size_t count;
};

struct CUstream_st {
  int device;
  struct CUgraph_st *capture;
  unsigned long long capture_id;
  enum cudaStreamCaptureMode mode;
  pthread_t capturer;
  int is_invalidated;
  struct CUstream_st *next;
};

struct CUevent_st { double time; };
struct CUmod_st { int device; long number; };  // its only function has the same address
typedef struct { cudaStream_t stream; void *workspace; } Blas;
typedef struct Block { char *start; size_t bytes; struct Block *next; } Block;

// Python sets these.
int stand_in_capability = 90;
double stand_in_clock;  // in milliseconds
long (*stand_in_load)(const void *image);
long (*stand_in_prepare)(long module, const CUlaunchConfig *config, void **parameters);
void (*stand_in_run)(long job);

static pthread_mutex_t mutex = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static char *memory, *log_text;
static size_t used[DEVICES], log_bytes;
static FILE *log_file;
static Block *blocks;
static struct CUstream_st default_streams[DEVICES] = {{.device = 0}, {.device = 1}}, *streams;
static unsigned long long captures;
static __thread int device, has_context, last_error;
static __thread enum cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;
static __thread cudaStream_t configured_stream;

static void unlock(int *held) { pthread_mutex_unlock(&mutex); }
#define LOCKED __attribute__((cleanup(unlock))) int held = pthread_mutex_lock(&mutex)
#define TRY(call) do { int status = (call); if (status) return status; } while (0)
#define SUCCEEDS(name) int name() { return 0; }

// The log.

void stand_in_note(const char *format, ...) {
  LOCKED;
  va_list values;
  if (!log_file) log_file = open_memstream(&log_text, &log_bytes);
  va_start(values, format);
  vfprintf(log_file, format, values);
  va_end(values);
  fputc('\n', log_file);
}

// The lines since the last call.
const char *stand_in_take_log(void) {
  LOCKED;
  if (!log_file) return "";
  fclose(log_file);
  log_file = NULL;
  return log_text;
}

static int fault(int status, const char *name, const char *problem) {
  stand_in_note("fault: %s %s", name, problem);
  return last_error = status;
}

// Capture.

static cudaStream_t resolve(cudaStream_t stream) {
  return (size_t)stream <= (size_t)cudaStreamPerThread ? &default_streams[device] : stream;
}

static int invalidate(cudaStream_t stream, const char *name) {
  stream->is_invalidated = 1;
  return fault(cudaErrorStreamCaptureUnsupported, name, "is illegal during a capture");
}

// For a call that is "potentially unsafe": one that acts at once, and that no graph records.
static int check_unsafe(const char *name) {
  LOCKED;
  has_context = 1;
  stand_in_note("%s", name);
  if (thread_mode == cudaStreamCaptureModeRelaxed) return 0;
  for (cudaStream_t stream = streams; stream; stream = stream->next) {
    if (!stream->capture || stream->mode == cudaStreamCaptureModeRelaxed) continue;
    int are_global = stream->mode == cudaStreamCaptureModeGlobal && thread_mode == stream->mode;
    if (are_global || pthread_equal(stream->capturer, pthread_self())) return invalidate(stream, name);
  }
  return 0;
}

int cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) {
  enum cudaStreamCaptureMode before = thread_mode;
  thread_mode = *mode;
  *mode = before;
  return 0;
}

int cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
  LOCKED;
  if (resolve(stream) != stream || stream->capture)
    return fault(cudaErrorIllegalState, __func__, "is given a stream that cannot capture");
  stream->capture = calloc(1, sizeof *stream->capture);
  stream->capture_id = ++captures;
  stream->mode = mode;
  stream->capturer = pthread_self();
  stream->is_invalidated = 0;
  return 0;
}

int cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
  LOCKED;
  *graph = stream->is_invalidated ? NULL : stream->capture;
  stream->capture = NULL;
  if (!*graph) return last_error = cudaErrorStreamCaptureInvalidated;
  stand_in_note("capture");
  return 0;
}

int cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
  stream = resolve(stream);
  *status = stream->capture ? cudaStreamCaptureStatusActive + stream->is_invalidated : 0;
  return 0;
}

int cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status,
                             unsigned long long *id, cudaGraph_t *graph) {
  if (id) *id = resolve(stream)->capture_id;
  if (graph) *graph = resolve(stream)->capture;
  return cudaStreamIsCapturing(stream, status);
}

// Memory.

// Or -1 for an address of the host's.
int stand_in_device_of(const char *pointer) {
  int is_ours = memory && pointer >= memory && pointer < memory + DEVICES * DEVICE_BYTES;
  return is_ours ? (pointer - memory) / DEVICE_BYTES : -1;
}

// From an address to the end of its allocation. It is 0 if that has been freed.
size_t stand_in_bytes_after(const char *pointer) {
  LOCKED;
  for (Block *block = blocks; block; block = block->next)
    if (pointer >= block->start && pointer < block->start + block->bytes)
      return block->start + block->bytes - pointer;
  return 0;
}

int cudaMalloc(void **pointer, size_t bytes) {
  LOCKED;
  TRY(check_unsafe(__func__));
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  if (!memory) memory = mmap(NULL, DEVICES * DEVICE_BYTES, PROT_NONE, flags, -1, 0);
  Block *block = malloc(sizeof *block);
  *block = (Block){memory + device * DEVICE_BYTES + used[device], bytes, blocks};
  if (mprotect(block->start, bytes, PROT_READ | PROT_WRITE)) return last_error = cudaErrorMemoryAllocation;
  used[device] += (bytes / PAGE + 2) * PAGE;
  blocks = block;
  *pointer = block->start;
  return 0;
}

int cudaFree(void *pointer) {
  LOCKED;
  TRY(check_unsafe(__func__));
  for (Block **link = &blocks; *link; link = &(*link)->next)
    if ((*link)->start == pointer) {
      mmap(pointer, (*link)->bytes, PROT_NONE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      *link = (*link)->next;
      break;
    }
  return 0;
}

int cudaHostAlloc(void **pointer, size_t bytes) {
  TRY(check_unsafe(__func__));
  return posix_memalign(pointer, 4096, bytes);
}

int cudaFreeHost(void *pointer) {
  free(pointer);
  return 0;
}

int cudaMemGetInfo(size_t *unused, size_t *total) {
  *unused = *total = (size_t)80 << 30;
  return 0;
}

int cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *pointer) {
  attributes->device = stand_in_device_of(pointer);
  attributes->type = attributes->device < 0 ? cudaMemoryTypeUnregistered : cudaMemoryTypeDevice;
  return 0;
}

// Work.

static int run(const Work *work) {
  for (int at = 0; at < MOST_POINTERS; at++)
    if (stand_in_device_of(work->pointers[at]) >= 0 && !stand_in_bytes_after(work->pointers[at]))
      return fault(cudaErrorIllegalAddress, work->name, "uses memory that has been freed");
  if (work->job) stand_in_run(work->job);
  if (work->bytes && work->pointers[1]) memmove((void *)work->pointers[0], work->pointers[1], work->bytes);
  if (work->bytes && !work->pointers[1]) memset((void *)work->pointers[0], work->fill, work->bytes);
  return 0;
}

static int enqueue(cudaStream_t stream, Work work) {
  stream = resolve(stream);
  has_context = 1;
  if (!stream->capture) {
    stand_in_note("%s %zu bytes on stream %p", work.name, work.bytes, stream);
    return run(&work);
  }
  if (stream->is_invalidated) return last_error = cudaErrorStreamCaptureInvalidated;
  Work *kept = memcpy(malloc(sizeof work), &work, sizeof work);
  *(stream->capture->last ? &stream->capture->last->next : &stream->capture->first) = kept;
  stream->capture->last = kept;
  stream->capture->count++;
  return 0;
}

int stand_in_enqueue(cudaStream_t stream, long job) {
  return enqueue(stream, (Work){"arithmetic", .job = job});
}

int cudaMemcpyAsync(void *target, const void *source, size_t bytes, int kind, cudaStream_t stream) {
  return enqueue(stream, (Work){__func__, {target, source}, bytes});
}

int cudaMemcpyPeerAsync(void *target, int to, const void *source, int from, size_t bytes, cudaStream_t stream) {
  return enqueue(stream, (Work){__func__, {target, source}, bytes});
}

int cudaMemcpy(void *target, const void *source, size_t bytes) {
  TRY(check_unsafe(__func__));
  return run(&(Work){__func__, {target, source}, bytes});
}

int cudaMemsetAsync(void *target, int fill, size_t bytes, cudaStream_t stream) {
  return enqueue(stream, (Work){__func__, {target}, bytes, fill});
}

// Torch's own kernels compute nothing here. `aten.py` makes up for that.
int cudaLaunchKernel(void *function, dim3 grid, dim3 block, void **arguments, size_t shared, cudaStream_t stream) {
  return enqueue(stream, (Work){__func__});
}

int __cudaLaunchKernel(void *function, dim3 grid, dim3 block, void **arguments, size_t shared, cudaStream_t stream) {
  return cudaLaunchKernel(function, grid, block, arguments, shared, stream);
}

int cudaLaunchKernelExC(const cudaLaunchConfig_t *config) { return enqueue(config->stream, (Work){__func__}); }

int __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  configured_stream = stream;
  return 0;
}

int __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, cudaStream_t *stream) {
  *stream = configured_stream;
  return 0;
}

int cudaFuncGetAttributes(struct cudaFuncAttributes *attributes) {
  int version = stand_in_capability;
  *attributes = (struct cudaFuncAttributes){.maxThreadsPerBlock = 1024, .ptxVersion = version, .binaryVersion = version};
  return 0;
}

int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *count) {
  *count = 2;
  return 0;
}

SUCCEEDS(__cudaGetKernel)
SUCCEEDS(cudaFuncSetAttribute)

// Graphs. One that is instantiated is the graph itself, and none is freed.

int cudaGraphGetNodes(cudaGraph_t graph, void *nodes, size_t *count) {
  *count = graph->count;
  return 0;
}

int cudaGraphInstantiateWithFlags(cudaGraph_t *instance, cudaGraph_t graph) {
  *instance = graph;
  return 0;
}

int cudaGraphLaunch(cudaGraph_t graph, cudaStream_t stream) {
  stand_in_note("replay on stream %p", resolve(stream));
  for (Work *work = graph->first; work; work = work->next) TRY(run(work));
  return 0;
}

SUCCEEDS(cudaGraphDestroy)
SUCCEEDS(cudaGraphExecDestroy)

// Streams and events.

int cudaStreamCreate(cudaStream_t *stream) {
  LOCKED;
  *stream = calloc(1, sizeof **stream);
  **stream = (struct CUstream_st){.device = device, .next = streams};
  streams = *stream;
  has_context = 1;
  return 0;
}

int cudaStreamCreateWithFlags(cudaStream_t *stream) { return cudaStreamCreate(stream); }
int cudaStreamCreateWithPriority(cudaStream_t *stream) { return cudaStreamCreate(stream); }

int cudaStreamSynchronize(cudaStream_t stream) {
  return resolve(stream)->capture ? invalidate(resolve(stream), __func__) : check_unsafe(__func__);
}

int cudaStreamQuery(cudaStream_t stream) {
  return resolve(stream)->capture ? invalidate(resolve(stream), __func__) : 0;
}

int cudaDeviceSynchronize(void) {
  LOCKED;
  for (cudaStream_t stream = streams; stream; stream = stream->next)
    if (stream->capture && stream->device == device) return invalidate(stream, __func__);
  return check_unsafe(__func__);
}

int cudaEventCreateWithFlags(cudaEvent_t *event) {
  *event = calloc(1, sizeof **event);
  return 0;
}

int cudaEventRecord(cudaEvent_t event) {
  event->time = stand_in_clock;
  return 0;
}

int cudaEventRecordWithFlags(cudaEvent_t event) { return cudaEventRecord(event); }
int cudaEventQuery(void) { return check_unsafe(__func__); }
int cudaEventSynchronize(void) { return check_unsafe(__func__); }

int cudaEventElapsedTime(float *time, cudaEvent_t start, cudaEvent_t end) {
  *time = end->time - start->time;
  return 0;
}

SUCCEEDS(cudaEventDestroy)
SUCCEEDS(cudaStreamDestroy)
SUCCEEDS(cudaStreamWaitEvent)

// Devices and errors.

#define GIVES(name, value) int name(int *result) { *result = value; return 0; }
GIVES(cudaGetDeviceCount, DEVICES)
GIVES(cudaGetDevice, device)
GIVES(cudaDriverGetVersion, CUDA_VERSION)
GIVES(cudaRuntimeGetVersion, CUDA_VERSION)
GIVES(cudaDeviceCanAccessPeer, 0)

int cudaSetDevice(int index) {
  if (index < 0 || index >= DEVICES) return last_error = cudaErrorInvalidDevice;
  device = index;
  has_context = 1;
  return 0;
}

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  *greatest = -5;
  return 0;
}

int cudaGetDeviceProperties(struct cudaDeviceProp *properties) {
  *properties = (struct cudaDeviceProp){
      .name = "stand-in", .totalGlobalMem = (size_t)80 << 30, .l2CacheSize = 50 << 20,
      .major = stand_in_capability / 10, .minor = stand_in_capability % 10,
      .multiProcessorCount = 132, .warpSize = 32, .regsPerBlock = 1 << 16, .regsPerMultiprocessor = 1 << 16,
      .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048, .maxBlocksPerMultiProcessor = 32,
      .maxThreadsDim = {1024, 1024, 64}, .maxGridSize = {2147483647, 65535, 65535},
      .sharedMemPerBlock = 48 << 10, .sharedMemPerBlockOptin = 227 << 10, .sharedMemPerMultiprocessor = 228 << 10};
  return 0;
}

int cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: *value = stand_in_capability / 10; break;
    case cudaDevAttrComputeCapabilityMinor: *value = stand_in_capability % 10; break;
    case cudaDevAttrMultiProcessorCount: *value = 132; break;
    case cudaDevAttrMaxGridDimX: *value = 2147483647; break;
    default: *value = 227 << 10;  // the rest that torch asks for are limits
  }
  return 0;
}

int cudaPeekAtLastError(void) { return last_error; }

int cudaGetLastError(void) {
  int error = last_error;
  last_error = 0;
  return error;
}

// The driver. Its errors are not the runtime's last error.

static CUresult from_runtime(int error_before, int status) {
  last_error = error_before;
  return status;
}

#define AS_DRIVER(call) int error_before = last_error; return from_runtime(error_before, call)

CUresult cuGetErrorString(CUresult status, const char **text) {
  *text = "the stand-in refused the call";
  return 0;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
  *context = has_context ? (CUcontext)&default_streams[device] : NULL;
  return 0;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice index) {
  *context = (CUcontext)&default_streams[index];
  return 0;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice index, unsigned *flags, int *is_active) {
  *is_active = 1;
  return 0;
}

CUresult cuCtxSetCurrent(CUcontext context) { return cudaSetDevice(((cudaStream_t)context)->device); }

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  if (!has_context) return CUDA_ERROR_INVALID_CONTEXT;
  stand_in_note("%s", __func__);
  *module = malloc(sizeof **module);
  **module = (struct CUmod_st){device, stand_in_load(image)};
  return 0;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  *function = (CUfunction)module;
  return 0;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) { return 0; }

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
  CUmodule module = (CUmodule)function;
  if (!has_context) return CUDA_ERROR_INVALID_CONTEXT;
  if (module->device != device || resolve(config->hStream)->device != device)
    return fault(CUDA_ERROR_INVALID_HANDLE, __func__, "is given a function or stream of another device");
  long job = stand_in_prepare(module->number, config, parameters);
  AS_DRIVER(enqueue(config->hStream, (Work){__func__, .job = job}));
}

// Torch's kernels that it compiles at run time.
CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned i, unsigned j, unsigned k,
                        unsigned shared, CUstream stream, void **parameters, void **extra) {
  AS_DRIVER(enqueue(stream, (Work){"cudaLaunchKernel"}));
}

// cuBLAS. A product computes nothing, but it uses its workspace.

int cublasCreate_v2(Blas **handle) {
  if (check_unsafe("cublasCreate")) return 1;  // it allocates
  *handle = calloc(1, sizeof **handle);
  return 0;
}

int cublasSetStream_v2(Blas *handle, cudaStream_t stream) {
  *handle = (Blas){stream, NULL};
  return 0;
}

int cublasSetWorkspace_v2(Blas *handle, void *workspace) {
  handle->workspace = workspace;
  return 0;
}

#define PRODUCT(name) \
  int name(Blas *handle) { return enqueue(handle->stream, (Work){"cublas", {handle->workspace}}) != 0; }
PRODUCT(cublasSgemm_v2) PRODUCT(cublasDgemm_v2) PRODUCT(cublasGemmEx) PRODUCT(cublasSgemmEx)
PRODUCT(cublasSgemv_v2) PRODUCT(cublasDgemv_v2) PRODUCT(cublasSdot_v2) PRODUCT(cublasDdot_v2) PRODUCT(cublasDotEx)
PRODUCT(cublasSgemmStridedBatched) PRODUCT(cublasDgemmStridedBatched) PRODUCT(cublasGemmStridedBatchedEx)

int cublasLtMatmul(void *handle, void *how, void *alpha, void *a, void *a_layout, void *b, void *b_layout,
                   void *beta, void *c, void *c_layout, void *d, void *d_layout, void *algorithm,
                   void *workspace, size_t bytes, cudaStream_t stream) {
  return enqueue(stream, (Work){"cublas", {workspace, a, b, d}}) != 0;
}

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *how, void *a, void *b, void *c, void *d,
                                   void *preference, int wanted, void *results, int *found) {
  *found = 1;
  return 0;
}

SUCCEEDS(cublasDestroy_v2) SUCCEEDS(cublasSetMathMode) SUCCEEDS(cublasGetMathMode)
SUCCEEDS(cublasSetPointerMode_v2) SUCCEEDS(cublasGetPointerMode_v2)
SUCCEEDS(cublasLtMatmulDescCreate) SUCCEEDS(cublasLtMatmulDescDestroy) SUCCEEDS(cublasLtMatmulDescSetAttribute)
SUCCEEDS(cublasLtMatrixLayoutCreate) SUCCEEDS(cublasLtMatrixLayoutDestroy) SUCCEEDS(cublasLtMatrixLayoutSetAttribute)
SUCCEEDS(cublasLtMatmulPreferenceCreate) SUCCEEDS(cublasLtMatmulPreferenceDestroy)
SUCCEEDS(cublasLtMatmulPreferenceSetAttribute)
