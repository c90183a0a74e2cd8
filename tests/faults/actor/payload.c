/* Makes and checks payloads, and guards the buffers that the library has given back. */
#include <string.h>
#include <sys/mman.h>

#include "actor.h"

static const uint64_t STEP = 0x9e3779b97f4a7c15, SEALED = 0x5ea1ed;

uint64_t seed_of(uint64_t tag, uint64_t serial)
{
	return tag * 0xd1342543de82ef95 + serial * 0xaf251af3b0f025b5;
}

void fill(void *buffer, size_t size, uint64_t seed)
{
	char *at = buffer;
	for (; size >= sizeof seed; size -= sizeof seed, at += sizeof seed, seed += STEP)
		memcpy(at, &seed, sizeof seed);
	memcpy(at, &seed, size);
}

bool holds(const void *buffer, size_t size, uint64_t seed)
{
	const char *at = buffer;
	for (; size >= sizeof seed; size -= sizeof seed, at += sizeof seed, seed += STEP)
		if (memcmp(at, &seed, sizeof seed))
			return false;
	return !memcmp(at, &seed, size);
}

void *map_pages(size_t size)
{
	void *pages = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	REQUIRE(pages != MAP_FAILED, "cannot map %zu bytes: %m", size);
	return pages;
}

/* From now on an access by this process crashes it, and a copy that the kernel had begun spoils the pattern. */
void seal(void *pages, size_t size)
{
	fill(pages, size, SEALED);
	REQUIRE(!mprotect(pages, size, PROT_NONE), "mprotect: %m");
}

void check_and_unmap(void *sealed, size_t size)
{
	REQUIRE(!mprotect(sealed, size, PROT_READ), "mprotect: %m");
	REQUIRE(holds(sealed, size, SEALED), "a buffer was written after its outcome");
	munmap(sealed, size);
}
