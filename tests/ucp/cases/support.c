#include "support.h"

#include <errno.h>
#include <signal.h>
#include <stdarg.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

const size_t SIZES[] = {0, 1, 8, 41, 4096, 4097, 65536, 70001, 300000, LARGE};
const ucp_request_param_t PLAIN = {0};
const ucp_request_param_t FORCE = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_EP_CLOSE_FLAG_FORCE};

ucp_params_t context_params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = FEATURES};
ucp_worker_params_t worker_params;
ucp_context_h context;
ucp_worker_h worker;
ucp_ep_h ep;
ucp_address_t *far_address;
bool first = true;

static void (*wanted_body)(void);
static int side_channel = -1;
static pid_t second;
static bool second_died;

void add_case(const char *name, void (*body)(void))
{
    const char *wanted = getenv("CASE");
    if (wanted && !strcmp(name, wanted))
        wanted_body = body;
}

void fail(const char *file, int line, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fprintf(stderr, "%s:%d: in the %s process: ", file, line, first ? "first" : "second");
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    _exit(1);
}

/* A failure of the second process ends the first at once. */
static void on_child(int signal, siginfo_t *child, void *unused)
{
    bool expected = child->si_code == CLD_EXITED ? child->si_status == 0 : child->si_status == SIGKILL;
    if (!expected)
        _exit(2);
}

static void open_worker(void)
{
    OK(ucp_init(&context_params, NULL, &context));
    OK(ucp_worker_create(context, &worker_params, &worker));
}

static ucp_address_t *own_address(size_t *length)
{
    ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
    OK(ucp_worker_query(worker, &attr));
    ucp_address_t *copy = memcpy(malloc(attr.address_length), attr.address, attr.address_length);
    ucp_worker_release_address(worker, attr.address);
    *length = attr.address_length;
    return copy;
}

void start_alone(void)
{
    size_t length;
    open_worker();
    far_address = own_address(&length);
    ep = connect_to(far_address, (ucp_ep_params_t){0});
}

void start_strangers(void)
{
    int ends[2];
    struct sigaction action = {.sa_sigaction = on_child, .sa_flags = SA_SIGINFO | SA_NOCLDSTOP | SA_RESTART};
    EQUAL(sigaction(SIGCHLD, &action, NULL), 0);
    EQUAL(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends), 0);
    second = fork();
    CHECK(second >= 0);
    first = second != 0;
    if (!first)
        prctl(PR_SET_PDEATHSIG, SIGKILL);
    side_channel = ends[first];
    close(ends[!first]);

    size_t length;
    open_worker();
    far_address = own_address(&length);
    tell(far_address, length);
    hear(far_address, length);
}

void start_pair(void)
{
    start_strangers();
    ep = connect_to(far_address, (ucp_ep_params_t){0});
}

void stop(void)
{
    barrier();
    if (ep)
        close_ep();
    barrier();
    if (worker)
        ucp_worker_destroy(worker);
    if (context)
        ucp_cleanup(context);
    worker = NULL;
    context = NULL;
}

void tell(const void *bytes, size_t length)
{
    EQUAL(send(side_channel, bytes, length, MSG_NOSIGNAL), length);
}

void hear(void *bytes, size_t length)
{
    ssize_t heard;
    while ((heard = recv(side_channel, bytes, length, worker ? MSG_DONTWAIT : 0)) < 0 && errno == EAGAIN)
        ucp_worker_progress(worker);
    EQUAL(heard, length);
}

void barrier(void)
{
    char token = 0;
    if (side_channel >= 0) {
        tell(&token, 1);
        hear(&token, 1);
    }
}

void second_dies(void)
{
    barrier();
    if (!first)
        raise(SIGKILL);
    EQUAL(waitpid(second, NULL, 0), second);
    second_died = true;
    side_channel = -1;
}

void second_pauses(void)
{
    int status;
    barrier();
    if (first)
        CHECK(waitpid(second, &status, WUNTRACED) == second && WIFSTOPPED(status));
    else
        raise(SIGSTOP);
}

void resume_second(void)
{
    EQUAL(kill(second, SIGCONT), 0);
}

ucs_status_t finish(ucs_status_ptr_t reply)
{
    if (!UCS_PTR_IS_PTR(reply))
        return UCS_PTR_STATUS(reply);
    UNTIL(ucp_request_check_status(reply) != UCS_INPROGRESS);
    ucs_status_t status = ucp_request_check_status(reply);
    ucp_request_free(reply);
    return status;
}

ucp_ep_h connect_to(ucp_address_t *address, ucp_ep_params_t params)
{
    ucp_ep_h made;
    params.field_mask |= UCP_EP_PARAM_FIELD_REMOTE_ADDRESS;
    params.address = address;
    OK(ucp_ep_create(worker, &params, &made));
    return made;
}

void close_ep(void)
{
    DONE(ucp_ep_close_nbx(ep, second_died ? &FORCE : &PLAIN));
    ep = NULL;
}

bool shm_allowed(void)
{
    const char *transports = getenv("SELVEDGE_TRANSPORTS");
    return !transports || strstr(transports, "shm");
}

static unsigned char pattern(size_t at, unsigned seed)
{
    return at + (at >> 8) * 7 + (at >> 16) * 13 + seed * 31 + 1;
}

unsigned char *patterned(size_t length, unsigned seed)
{
    unsigned char *bytes = kept(malloc(length + 1));
    for (size_t at = 0; at < length; at++)
        bytes[at] = pattern(at, seed);
    return bytes;
}

bool has_pattern(const void *bytes, size_t length, unsigned seed)
{
    for (size_t at = 0; at < length; at++)
        if (((const unsigned char *)bytes)[at] != pattern(at, seed))
            return false;
    return true;
}

static void note_failure(void *argument, ucp_ep_h failed, ucs_status_t status)
{
    struct failure *failure = argument;
    failure->calls++;
    failure->status = status;
}

ucp_ep_params_t watched(struct failure *failure)
{
    return (ucp_ep_params_t){
        .field_mask = UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER,
        .err_mode = UCP_ERR_HANDLING_MODE_PEER,
        .err_handler = {note_failure, failure},
    };
}

static void note_length(void *request, ucs_status_t status, size_t length, void *user_data)
{
    struct outcome *outcome = user_data;
    EQUAL(ucp_request_check_status(request), status);
    outcome->calls++;
    outcome->status = status;
    outcome->length = length;
}

static void note_send(void *request, ucs_status_t status, void *user_data)
{
    note_length(request, status, 0, user_data);
}

static void note_tag(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *user_data)
{
    ((struct outcome *)user_data)->tag = info->sender_tag;
    note_length(request, status, info->length, user_data);
}

enum { NOTIFY = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FLAG_NO_IMM_CMPL };

ucp_request_param_t on_send(struct outcome *outcome)
{
    return (ucp_request_param_t){.op_attr_mask = NOTIFY, .cb.send = note_send, .user_data = outcome};
}

ucp_request_param_t on_tag(struct outcome *outcome)
{
    return (ucp_request_param_t){.op_attr_mask = NOTIFY, .cb.recv = note_tag, .user_data = outcome};
}

ucp_request_param_t on_length(struct outcome *outcome)
{
    return (ucp_request_param_t){.op_attr_mask = NOTIFY, .cb.recv_stream = note_length, .user_data = outcome};
}

ucp_request_param_t with_flags(unsigned flags)
{
    return (ucp_request_param_t){.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = flags};
}

ucp_request_param_t with_datatype(ucp_datatype_t datatype)
{
    return (ucp_request_param_t){.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE, .datatype = datatype};
}

void set_handler(unsigned id, ucp_am_recv_callback_t handler, void *argument)
{
    ucp_am_handler_param_t param = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
        .id = id,
        .cb = handler,
        .arg = argument,
    };
    OK(ucp_worker_set_am_recv_handler(worker, &param));
}

ucp_mem_map_params_t allocated(size_t length)
{
    return (ucp_mem_map_params_t){
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS,
        .length = length,
        .flags = UCP_MEM_MAP_ALLOCATE,
    };
}

ucp_mem_map_params_t registered(size_t length)
{
    return (ucp_mem_map_params_t){
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH,
        .address = kept(calloc(length, 1)),
        .length = length,
    };
}

struct window open_window(ucp_mem_map_params_t params)
{
    struct window window;
    ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS | UCP_MEM_ATTR_FIELD_LENGTH};
    OK(ucp_mem_map(context, &params, &window.handle));
    OK(ucp_mem_query(window.handle, &attr));
    EQUAL(attr.length, params.length);
    window.local = attr.address;
    window.remote = (uintptr_t)attr.address;

    void *packed;
    size_t length;
    OK(ucp_memh_pack(window.handle, &(ucp_memh_pack_params_t){0}, &packed, &length));
    if (side_channel >= 0) {
        tell(packed, length);
        tell(&window.remote, sizeof window.remote);
        hear(packed, length);
        hear(&window.remote, sizeof window.remote);
    }
    OK(ucp_ep_rkey_unpack(ep, packed, &window.key));
    ucp_memh_buffer_release(packed, &(ucp_memh_buffer_release_params_t){0});
    kept(window.handle);
    kept(window.key);
    barrier();
    return window;
}

void close_window(struct window window)
{
    barrier();
    ucp_rkey_destroy(unkept(window.key));
    OK(ucp_mem_unmap(context, unkept(window.handle)));
}

int main(void)
{
    int status = 0;
    CHECK(wanted_body);
    wanted_body();
    stop();
    if (second && !second_died)
        EQUAL(waitpid(second, &status, 0), second);
    return status != 0;
}
