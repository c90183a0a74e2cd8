/* The actor's commands. */
#include <poll.h>
#include <string.h>

#include "actor.h"

struct face *face;
static bool polling = true;

static void open_endpoint(void)
{
	struct face_options options = {
		.node = text("node"),
		.service = text("service"),
		.key = text("auth_key"),
		.queue_size = number("queue_size", 0),
		.counter = number("counter", 0),
		.auto_progress = number("auto_progress", 0),
		.sleeps = number("sleeps", 0),
	};
	int error = face_open(&face, &options);
	answer("error", error);
	if (!error) {
		struct blob address;
		face_address(face, &address);
		answer_bytes("address", &address);
	}
}

static void close_endpoint(void)
{
	if (face) {
		face_shut(face);
		close_regions();
		face_close(face);
		face = NULL;
	}
}

static void insert_peer(void)
{
	struct blob address;
	uint64_t peer = NO_PEER;
	bytes("address", &address);
	answer("error", face_insert(face, &address, &peer));
	answer("peer", peer);
}

static void remove_peer(void)
{
	face_remove(face, number("peer", NO_PEER));
}

static void set_polling(void)
{
	polling = number("on", 1);
}

static void report_status(void)
{
	uint64_t successes, errors;
	while (advance())
		;
	face_counter(face, &successes, &errors);
	answer("successes", successes);
	answer("errors", errors);
	answer("notices", notices);
	answer("signals", signals_caught);
}

/* Leaves the endpoint open. */
static void leave(void)
{
	exit(0);
}

static const struct {
	const char *name;
	void (*run)(void);
} COMMANDS[] = {
	{"open", open_endpoint},
	{"close", close_endpoint},
	{"insert", insert_peer},
	{"remove", remove_peer},
	{"polling", set_polling},
	{"status", report_status},
	{"exit", leave},
	{"start", start_job},
	{"await", await_job},
	{"cancel", cancel_job},
	{"drop", drop_job},
	{"rally", rally},
	{"visit", visit},
	{"register", add_region},
	{"unregister", close_region},
	{"check", check_region},
	{"fork", fork_child},
	{"signals", start_signals},
	{"hoard", hoard_descriptors},
	{"unhoard", return_descriptors},
	{"memory", limit_memory},
	{"scribble", scribble_on_rings},
	{"wakes", wake_repeatedly},
};

static void obey(const char *command)
{
	for (size_t i = 0; i < sizeof COMMANDS / sizeof *COMMANDS; i++) {
		if (!strcmp(command, COMMANDS[i].name)) {
			COMMANDS[i].run();
			end_answer();
			return;
		}
	}
	REQUIRE(false, "there is no command called %s", command);
}

int main(void)
{
	for (;;) {
		while (face && polling && poll(&(struct pollfd){STDIN_FILENO, POLLIN}, 1, 0) <= 0)
			take_turn(STDIN_FILENO);
		const char *command = read_command();
		if (!command)
			break;
		obey(command);
	}
	close_endpoint();
	return 0;
}
