/* Preloaded into the lab's engines. It makes libfabric's tcp provider act as its efa provider does, in the five
 * ways that NIXL's LIBFABRIC backend relies on. NIXL itself is unchanged.
 *
 * 1. An endpoint needs no source address. This gives it the engine's side-channel address.
 * 2. There are no connections. EFA accepts an operation for a peer that is dead, and fails it later. tcp answers
 *    "try again" until it has connected, which NIXL does for ever, in the one thread that serves every peer. So an
 *    operation that tcp will not take yet waits here, and fails if the peer stays out of reach. A link that heals
 *    works again, for which both ends must notice that their connection was lost.
 * 3. A write completes when it has landed, and not when the kernel has taken it.
 * 4. All peers share one send queue of 4,096 entries, which a peer that does not answer can fill.
 * 5. A read or a write waits until its peer has answered a handshake of EFA's own. Only 16 may wait, for all peers
 *    together, and a 17th gets "try again". NIXL's handshake does this for one rail alone, so here it does for none.
 *
 * Tests can also break the link. While the file that KVPUSH_LAB_LINK_DOWN names exists, whatever is sent fails. While
 * the one that KVPUSH_LAB_NO_ANSWERS names exists, no more peers answer.
 * The state is global, because an engine's rank has one endpoint.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { QUEUE_ENTRIES = 4096, MAX_PEERS = 512, MOST_BEFORE_ANSWER = 16 };
static const double UNREACHABLE_SECONDS = 8, LINK_DOWN_SECONDS = 0.05;

/* A send, a write or a peer's first read. NIXL gives each one buffer. */
struct operation {
    struct operation *next;
    uint64_t kind, flags, data;
    struct iovec buffer;
    struct fi_rma_iov target;
    void *descriptor, *context;
    fi_addr_t peer;
    double fails_at;
};

struct queue {
    struct operation *first, *last;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct queue waiting[MAX_PEERS], failing, before_answer;
static int entries_in_use, count_before_answer;
static char has_answered[MAX_PEERS];
static struct fid_ep *endpoint;

/* The provider's own functions, where we have put ours in their place. */
static struct fi_ops_fabric tcp_fabric;
static struct fi_ops_domain tcp_domain;
static struct fi_ops_msg tcp_msg;
static struct fi_ops_rma tcp_rma;
static struct fi_ops_cq tcp_cq;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void append(struct queue *queue, struct operation *operation) {
    operation->next = NULL;
    *(queue->first ? &queue->last->next : &queue->first) = operation;
    queue->last = operation;
}

static struct operation *take_first(struct queue *queue) {
    struct operation *first = queue->first;
    queue->first = first->next;
    return first;
}

static ssize_t give_to_tcp(struct operation *o) {
    if (o->kind == FI_SEND)
        return tcp_msg.senddata(
            endpoint, o->buffer.iov_base, o->buffer.iov_len, o->descriptor, o->data, o->peer, o->context);
    struct fi_msg_rma message = {&o->buffer, &o->descriptor, 1, o->peer, &o->target, 1, o->context, o->data};
    if (o->kind == FI_READ)
        return tcp_rma.readmsg(endpoint, &message, o->flags);
    return tcp_rma.writemsg(endpoint, &message, o->flags | FI_DELIVERY_COMPLETE);
}

/* Hands on a peer's waiting operations, in order, for as long as tcp takes them. */
static void flush(struct queue *queue) {
    while (queue->first) {
        if (give_to_tcp(queue->first) == 0)
            free(take_first(queue));
        else if (now() > queue->first->fails_at)
            append(&failing, take_first(queue));
        else
            break;
    }
}

static int is_switched_on(const char *variable) {
    const char *file = getenv(variable);
    return file && access(file, F_OK) == 0;
}

static void start(struct operation *operation, int is_down) {
    fi_addr_t peer = operation->peer;
    has_answered[peer] |= operation->kind != FI_SEND && !is_down;
    operation->fails_at = now() + (is_down ? LINK_DOWN_SECONDS : UNREACHABLE_SECONDS);
    append(is_down ? &failing : &waiting[peer], operation);
    flush(&waiting[peer]);
}

static ssize_t post(struct operation given) {
    if (given.peer >= MAX_PEERS)
        return -FI_EINVAL;
    int is_down = is_switched_on("KVPUSH_LAB_LINK_DOWN");
    pthread_mutex_lock(&lock);
    int awaits_answer = given.kind != FI_SEND && !has_answered[given.peer] && !is_down;
    int has_room = entries_in_use < QUEUE_ENTRIES && !(awaits_answer && count_before_answer >= MOST_BEFORE_ANSWER);
    if (has_room) {
        struct operation *operation = malloc(sizeof given);
        *operation = given;
        entries_in_use += given.kind != FI_READ;
        count_before_answer += awaits_answer;
        awaits_answer ? append(&before_answer, operation) : start(operation, is_down);
    }
    pthread_mutex_unlock(&lock);
    return has_room ? 0 : -FI_EAGAIN;
}

static ssize_t post_send(
    struct fid_ep *ep, const void *buffer, size_t size, void *descriptor, uint64_t data, fi_addr_t peer, void *context
) {
    return post((struct operation){.kind = FI_SEND, .data = data, .buffer = {(void *)buffer, size},
                                   .descriptor = descriptor, .context = context, .peer = peer});
}

static struct operation operation_of(uint64_t kind, const struct fi_msg_rma *message, uint64_t flags) {
    return (struct operation){.kind = kind, .flags = flags, .data = message->data, .buffer = *message->msg_iov,
                              .target = *message->rma_iov, .descriptor = *message->desc,
                              .context = message->context, .peer = message->addr};
}

static ssize_t post_write(struct fid_ep *ep, const struct fi_msg_rma *write, uint64_t flags) {
    return post(operation_of(FI_WRITE, write, flags));
}

/* A later read goes straight to tcp and takes no entry, so that this library adds nothing to the cost of a pull. */
static ssize_t post_read(struct fid_ep *ep, const struct fi_msg_rma *read, uint64_t flags) {
    if (read->addr < MAX_PEERS && has_answered[read->addr])
        return tcp_rma.readmsg(ep, read, flags);
    return post(operation_of(FI_READ, read, flags));
}

static int has_failure(void) { return failing.first && now() > failing.first->fails_at; }

static int was_posted_here(uint64_t flags) { return (flags & (FI_SEND | FI_WRITE)) != 0; }

static ssize_t read_completions(struct fid_cq *cq, void *entries, size_t most) {
    pthread_mutex_lock(&lock);
    if (before_answer.first && !is_switched_on("KVPUSH_LAB_NO_ANSWERS"))
        for (; before_answer.first; count_before_answer--)
            start(take_first(&before_answer), 0);
    for (int peer = 0; peer < MAX_PEERS; peer++)
        flush(&waiting[peer]);
    ssize_t count = has_failure() ? -FI_EAVAIL : tcp_cq.read(cq, entries, most);
    for (ssize_t each = 0; each < count; each++)
        entries_in_use -= was_posted_here(((struct fi_cq_data_entry *)entries)[each].flags);
    pthread_mutex_unlock(&lock);
    return count;
}

/* NIXL's progress thread reads one failure each time round its loop. In production that loop spins, but the lab has
 * it sleep when it is idle. So the sleep after a failure is skipped, or 500 failures would stop all peers for 0.5 s. */
static __thread int has_just_read_failure;

int nanosleep(const struct timespec *duration, struct timespec *left) {
    if (has_just_read_failure) {
        has_just_read_failure = 0;
        return 0;
    }
    int error = clock_nanosleep(CLOCK_REALTIME, 0, duration, left);
    return error ? (errno = error, -1) : 0;
}

static ssize_t read_failure(struct fid_cq *cq, struct fi_cq_err_entry *entry, uint64_t flags) {
    ssize_t count = 1;
    pthread_mutex_lock(&lock);
    if (has_failure()) {
        struct operation *failed = take_first(&failing);
        *entry = (struct fi_cq_err_entry){.op_context = failed->context, .flags = failed->kind, .err = FI_EHOSTUNREACH};
        free(failed);
    } else {
        count = tcp_cq.readerr(cq, entry, flags);
    }
    has_just_read_failure = count > 0;
    entries_in_use -= count > 0 && was_posted_here(entry->flags);
    pthread_mutex_unlock(&lock);
    return count;
}

/* tcp keeps keepalives on at the end that accepted a connection, and turns them off at the other. After a long cut
 * only the first has dropped it, and the second then refuses every new connection from that peer as a duplicate. So
 * where tcp turns keepalives off, they are turned on, with the times that it uses itself. */
int setsockopt(int socket, int level, int name, const void *value, socklen_t size) {
    static const int on = 1, idle_seconds = 5, interval_seconds = 2, probes = 2;
    if (endpoint && level == SOL_SOCKET && name == SO_KEEPALIVE && !*(const int *)value) {
        syscall(SYS_setsockopt, socket, IPPROTO_TCP, TCP_KEEPIDLE, &idle_seconds, sizeof(int));
        syscall(SYS_setsockopt, socket, IPPROTO_TCP, TCP_KEEPINTVL, &interval_seconds, sizeof(int));
        syscall(SYS_setsockopt, socket, IPPROTO_TCP, TCP_KEEPCNT, &probes, sizeof(int));
        value = &on;
    }
    return syscall(SYS_setsockopt, socket, level, name, value, size);
}

/* Replaces one function in a table of the provider's, once. The provider knows its tables by address, so a copy will
 * not do. */
#define HOOK(table, originals, function, ours) \
    (originals.function = originals.function ?: table->function, table->function = ours)

/* The fabric makes the domain, and the domain the rest, so each is hooked as it is made. */

static int open_endpoint(struct fid_domain *domain, struct fi_info *info, struct fid_ep **ep, void *context) {
    int error = tcp_domain.endpoint(domain, info, ep, context);
    if (!error && info->ep_attr->type == FI_EP_RDM) {  /* tcp makes one of another type for each connection */
        endpoint = *ep;
        HOOK(endpoint->msg, tcp_msg, senddata, post_send);
        HOOK(endpoint->rma, tcp_rma, writemsg, post_write);
        HOOK(endpoint->rma, tcp_rma, readmsg, post_read);
    }
    return error;
}

static int open_cq(struct fid_domain *domain, struct fi_cq_attr *attributes, struct fid_cq **cq, void *context) {
    int error = tcp_domain.cq_open(domain, attributes, cq, context);
    if (!error) {
        HOOK((*cq)->ops, tcp_cq, read, read_completions);
        HOOK((*cq)->ops, tcp_cq, readerr, read_failure);
    }
    return error;
}

static int open_domain(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **domain, void *context) {
    int error = tcp_fabric.domain(fabric, info, domain, context);
    if (!error) {
        HOOK((*domain)->ops, tcp_domain, endpoint, open_endpoint);
        HOOK((*domain)->ops, tcp_domain, cq_open, open_cq);
    }
    return error;
}

#define LIBFABRIC(name) ((typeof(&name))dlsym(dlopen("libfabric.so.1", RTLD_NOW), #name))

int fi_fabric(struct fi_fabric_attr *attributes, struct fid_fabric **fabric, void *context) {
    int error = LIBFABRIC(fi_fabric)(attributes, fabric, context);
    if (!error)
        HOOK((*fabric)->ops, tcp_fabric, domain, open_domain);
    return error;
}

int fi_getinfo(
    uint32_t version, const char *node, const char *service, uint64_t flags, const struct fi_info *hints,
    struct fi_info **found
) {
    const char *address = getenv("VLLM_NIXL_SIDE_CHANNEL_HOST") ?: "127.0.0.1";
    return LIBFABRIC(fi_getinfo)(version, address, "0", flags | FI_SOURCE, hints, found);
}
