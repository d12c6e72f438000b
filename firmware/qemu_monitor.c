/* Lets the host call an image's functions on QEMU's mps3-an547, as it does directly in Unicorn.
 * targets/qemu.py is the other end. Requests and replies pass through QEMU's standard input and
 * output by semihosting, which copies whole buffers at the host's speed. The monitor lives in the
 * TCMs, apart from the image, and ends QEMU when the host closes the pipe. */
#include "hal.h"

#define SCB_CFSR REGISTER(0xE000ED28)
#define SCB_MMFAR REGISTER(0xE000ED34)
#define SCB_CPACR REGISTER(0xE000ED88)
#define MPU_CTRL REGISTER(0xE000ED94)
#define MPU_RNR REGISTER(0xE000ED98)
#define MPU_RBAR REGISTER(0xE000ED9C)
#define MPU_RLAR REGISTER(0xE000EDA0)
#define FPU_FPCCR REGISTER(0xE000EF34)

#define ITCM 0x00000000u
#define DTCM 0x20000000u
#define TCM_BYTES 4096 /* as much of each as the monitor needs */

enum { READ, WRITE, ALLOW, CALL, RESUME };
enum { RETURNED, TRACED, FAULTED };
enum { SYS_OPEN = 0x01, SYS_WRITE = 0x05, SYS_READ = 0x06, SYS_EXIT = 0x18 };
enum { READ_AND_EXECUTE = 2 << 1, READ_AND_WRITE = 1, OWN_REGIONS = 2 };

typedef struct { uint32_t r0, r1, r2, r3, r12, lr, pc, xpsr; } ExceptionFrame;

typedef struct {
    uint32_t command;
    union {
        struct { uint32_t address, bytes; };
        struct { uint32_t region, start, end, writable; };
        struct { uint32_t function, r0, r1, stack, stack_end; };
    };
} Request;

static uint32_t from_host, to_host;

static uint32_t semihost(uint32_t operation, uint32_t first, uint32_t second, uint32_t third) {
    uint32_t arguments[] = {first, second, third};
    register uint32_t r0 __asm__("r0") = operation;
    register uint32_t *r1 __asm__("r1") = arguments;
    __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
    return r0;
}

static void transfer(uint32_t operation, uint32_t address, uint32_t bytes) {
    while (bytes) {
        uint32_t file = operation == SYS_READ ? from_host : to_host;
        uint32_t left = semihost(operation, file, address, bytes);
        if (left >= bytes) semihost(SYS_EXIT, 0, 0, 0);
        address += bytes - left;
        bytes = left;
    }
}

/* The machine has more memory than most boards, so the MPU makes all that is not allowed fault. */
static void allow(uint32_t region, uint32_t start, uint32_t end, bool writable) {
    MPU_RNR = region;
    MPU_RBAR = start | (writable ? READ_AND_WRITE : READ_AND_EXECUTE);
    MPU_RLAR = (end - 32) | 1;
    synchronise();
}

/* Calls a function on the image's own stack, which is the process stack. */
__attribute__((naked)) static uint32_t call(const Request *request __attribute__((unused))) {
    __asm__("push {r4, lr}\n ldmia r0, {r0, r1, r2, r3, r4, r12}\n"
            "msr psplim, r4\n msr psp, r12\n mov r12, r1\n mov r0, r2\n mov r1, r3\n"
            "mrs r2, control\n orr r2, #2\n msr control, r2\n isb\n"
            "blx r12\n"
            "mrs r2, control\n bic r2, #2\n msr control, r2\n isb\n pop {r4, pc}");
}

static void report(uint32_t event, uint32_t value, uint32_t status, uint32_t address) {
    uint32_t message[] = {event, value, status, address};
    transfer(SYS_WRITE, (uint32_t)message, sizeof message);
}

static void serve_until_resumed(void) {
    for (;;) {
        Request request;
        transfer(SYS_READ, (uint32_t)&request, sizeof request);
        if (request.command == READ) transfer(SYS_WRITE, request.address, request.bytes);
        if (request.command == WRITE) transfer(SYS_READ, request.address, request.bytes);
        if (request.command == ALLOW)
            allow(OWN_REGIONS + request.region, request.start, request.end, request.writable);
        if (request.command == CALL) report(RETURNED, call(&request), 0, 0);
        if (request.command == RESUME) return;
    }
}

static const ExceptionFrame *interrupted(void) {
    const ExceptionFrame *frame;
    __asm__ volatile("mrs %0, psp" : "=r"(frame));
    return frame;
}

/* The host puts an SVC in the image's trace hook when it wants to stop as each layer starts. */
static void on_trace(void) {
    report(TRACED, interrupted()->r0, 0, 0);
    serve_until_resumed();
}

static void on_fault(void) {
    enum { NO_FRAME = BIT(4) | BIT(12) | BIT(20) };
    uint32_t status = SCB_CFSR;
    report(FAULTED, status & NO_FRAME ? 0 : interrupted()->pc, status, SCB_MMFAR);
    serve_until_resumed();
}

void monitor_start(void) {
    enum { TO_READ = 0, TO_WRITE = 4 };
    SCB_CPACR |= 0xFu << 20;
    FPU_FPCCR = 0; /* no handler uses the FPU, so every exception frame is the short one */
    allow(0, ITCM, ITCM + TCM_BYTES, false);
    allow(1, DTCM, DTCM + TCM_BYTES, true);
    MPU_CTRL = 1;
    synchronise();
    from_host = semihost(SYS_OPEN, (uint32_t)":tt", TO_READ, 3);
    to_host = semihost(SYS_OPEN, (uint32_t)":tt", TO_WRITE, 3);
    report(RETURNED, 0, 0, 0);
    serve_until_resumed();
}

__attribute__((used, section(".vectors"))) static const struct {
    uint32_t stack;
    void (*reset)(void), (*faults[9])(void), (*supervisor_call)(void);
} vectors = {DTCM + TCM_BYTES, monitor_start, {[0 ... 8] = on_fault}, on_trace};
