/* Reads commands and writes answers. */
#include <inttypes.h>
#include <string.h>

#include "actor.h"

static char line[8192];
static char *words[32];
static bool answering;

/* Tests send a line only after the last one's answer, so a read never holds more than one. */
const char *read_command(void)
{
	size_t length = 0;
	while (!length || line[length - 1] != '\n') {
		ssize_t count = read(STDIN_FILENO, line + length, sizeof line - 1 - length);
		if (count == 0)
			return NULL;
		length += count > 0 ? count : 0;
	}
	line[length] = 0;
	char *rest = line, *command = strsep(&rest, " \n");
	for (size_t i = 0; i < sizeof words / sizeof *words - 1; i++)
		words[i] = strsep(&rest, " \n");
	return command;
}

const char *text(const char *name)
{
	size_t length = strlen(name);
	for (char **word = words; *word; word++)
		if (!strncmp(*word, name, length) && (*word)[length] == '=')
			return *word + length + 1;
	return NULL;
}

uint64_t number(const char *name, uint64_t otherwise)
{
	return text(name) ? strtoull(text(name), NULL, 10) : otherwise;
}

size_t choice(const char *name, const char *const *choices)
{
	REQUIRE(text(name), "%s is missing", name);
	size_t index = 0;
	while (choices[index] && strcmp(choices[index], text(name)))
		index++;
	REQUIRE(choices[index], "there is no %s called %s", name, text(name));
	return index;
}

void bytes(const char *name, struct blob *blob)
{
	const char *digits = text(name);
	REQUIRE(digits && strlen(digits) / 2 <= sizeof blob->bytes, "%s is missing or too long", name);
	blob->length = strlen(digits) / 2;
	for (size_t i = 0; i < blob->length; i++)
		sscanf(digits + 2 * i, "%2hhx", &blob->bytes[i]);
}

static void begin_member(const char *name)
{
	printf("%s\"%s\": ", answering ? ", " : "{", name);
	answering = true;
}

void answer(const char *name, int64_t value)
{
	begin_member(name);
	printf("%" PRId64, value);
}

void answer_bytes(const char *name, const struct blob *blob)
{
	begin_member(name);
	putchar('"');
	for (size_t i = 0; i < blob->length; i++)
		printf("%02x", blob->bytes[i]);
	putchar('"');
}

void end_answer(void)
{
	puts(answering ? "}" : "{}");
	fflush(stdout);
	answering = false;
}
