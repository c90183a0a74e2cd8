/* Memory that peers may access. A region starts with the payload of seed 0. */
#include <inttypes.h>

#include "actor.h"

enum { MAX_REGIONS = 256 };

static struct region {
	char *memory;
	size_t size;
	void *handle;
} regions[MAX_REGIONS];
static size_t count;

uint64_t notices;

void add_region(void)
{
	REQUIRE(count < MAX_REGIONS, "too many regions");
	struct region *region = &regions[count];
	struct blob key;
	region->size = number("size", 8);
	region->memory = map_pages(region->size);
	fill(region->memory, region->size, 0);
	region->handle = face_register(face, region->memory, region->size, number("readable", 1), number("writable", 1), &key);
	notices = 0;
	answer("region", count++);
	answer_bytes("key", &key);
}

static void unregister(struct region *region)
{
	face_unregister(face, region->handle);
	region->handle = NULL;
	seal(region->memory, region->size);
}

void close_region(void)
{
	unregister(&regions[number("region", 0)]);
}

void close_regions(void)
{
	while (count) {
		struct region *region = &regions[--count];
		if (region->handle)
			unregister(region);
		check_and_unmap(region->memory, region->size);
	}
}

/* Says whether the region starts with the payload of `tag` and `serial`. */
void check_region(void)
{
	struct region *region = &regions[number("region", 0)];
	uint64_t seed = seed_of(number("tag", 0), number("serial", 0));
	answer("holds", holds(region->memory, number("size", region->size), seed));
}

/* Writes with data have tag 0, and lie end to end in the newest region. The data is their serial number and size. */
void on_written(uint64_t data)
{
	uint64_t serial = data >> 32, size = (uint32_t)data;
	REQUIRE(serial == notices++, "write %" PRIu64 " was announced out of turn", serial);
	REQUIRE(holds(regions[count - 1].memory + serial * size, size, seed_of(0, serial)),
		"write %" PRIu64 " was announced with wrong bytes", serial);
}
