/* NIXL's libfabric back end links to CUDA's driver and runtime. This stands in for both, on a machine with no GPU. */

enum { NO_DEVICE = 100 };

int cuCtxSetCurrent(void) { return NO_DEVICE; }
int cuDeviceGetPCIBusId(void) { return NO_DEVICE; }
int cuPointerGetAttributes(void) { return NO_DEVICE; }
int cudaSetDevice(void) { return NO_DEVICE; }
const char *cudaGetErrorString(void) { return "there is no GPU"; }
