/* A library that opens one endpoint as it is loaded. */
#include "endpoint.h"

__attribute__((constructor)) static void open_one(void)
{
	open_endpoint(FI_THREAD_DOMAIN);
}
