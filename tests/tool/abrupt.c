/* Opens an endpoint, and ends as the child of Python's multiprocessing does. */
#include "face.h"

void on_outcome(struct operation *op)
{
}

void on_written(uint64_t data)
{
}

int main(void)
{
	struct face *face;
	_exit(face_open(&face, &(struct face_options){0}));
}
