/* loading LIBRARY: the time and memory that it takes to load LIBRARY, with all that it needs. */
#include <dlfcn.h>

#include "machine.h"

int main(int argc, char **argv)
{
	double resident = resident_bytes(), start = now();
	if (!dlopen(argv[1], RTLD_NOW)) {
		fprintf(stderr, "%s\n", dlerror());
		return 1;
	}
	printf("open-ms %g\n", (now() - start) * 1e3);
	printf("open-MiB %g\n", (resident_bytes() - resident) / (1 << 20));
	return 0;
}
