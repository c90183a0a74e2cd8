/* How far apart two cores are just now. A host may move them, and every figure with them. */
#pragma once

#include <stdatomic.h>

#include "machine.h"

enum { DISTANCE_LINES = 64 };

/* Zeroed memory that the two sides share. */
struct trips {
	struct {
		_Alignas(128) _Atomic long serial;
	} lines[2][DISTANCE_LINES];
};

/* The microseconds that a bare cache line takes, as the best of a few laps. Both sides call it, and `stir` now and then. */
static inline double trip_time(struct trips *shared, int side, void (*stir)(void))
{
	static long serial;
	double best = 1;
	for (int lap = 0; lap < 5; lap++) {
		double start = now();
		serial++;
		for (int line = 0; line < DISTANCE_LINES; line++) {
			for (int sender = 0; sender < 2; sender++) {
				_Atomic long *word = &shared->lines[sender][line].serial;
				if (sender == side)
					atomic_store(word, serial);
				for (long polls = 1; atomic_load(word) < serial; polls++)
					if (stir && polls % (1 << 16) == 0)
						stir();
			}
		}
		double took = (now() - start) / DISTANCE_LINES / 2;
		best = took < best ? took : best;
	}
	return best * 1e6;
}
