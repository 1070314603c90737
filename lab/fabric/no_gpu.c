/* Stands in for CUDA's driver and runtime libraries. NIXL's LIBFABRIC plugin links these functions, and calls them
 * only for GPU memory. */
enum { NOT_INITIALIZED = 3 };

int cuCtxSetCurrent(void) { return NOT_INITIALIZED; }
int cuDeviceGetPCIBusId(void) { return NOT_INITIALIZED; }
int cuPointerGetAttributes(void) { return NOT_INITIALIZED; }
int cudaSetDevice(void) { return NOT_INITIALIZED; }
const char *cudaGetErrorString(void) { return "the lab has no GPU"; }
