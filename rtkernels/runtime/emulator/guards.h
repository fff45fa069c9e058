// Turns what would kill or hang the process into a fault: a crash, a trap, a stack overflow, an endless
// loop. Part of scheduler.cpp. The handlers are in place only during a launch.

namespace {

constexpr int TICK_MILLISECONDS = 10;
constexpr int TICK = SIGURG;  // ignored by default, so a late one is harmless
constexpr int GUARDED[] = {SIGSEGV, SIGBUS, SIGILL, SIGTRAP, SIGFPE, TICK, SIGINT};

struct sigaction outer_actions[NSIG];
pthread_t launching_thread;
volatile sig_atomic_t interrupted;
unsigned timed_block;
int block_milliseconds, most_block_milliseconds;

// The interrupted instruction if it is the kernel's own, where no lock is held; else null.
void* in_kernel(void* context) {
  const auto& registers = static_cast<ucontext_t*>(context)->uc_mcontext;
#if defined(__x86_64__)
  const uintptr_t at = registers.gregs[REG_RIP];
#elif defined(__aarch64__)
  const uintptr_t at = registers.pc;
#else
  const uintptr_t at = 0;
#endif
  return at >= library_base && at < library_end ? reinterpret_cast<void*>(at + 1) : nullptr;
}

void on_signal(int number, siginfo_t* info, void* context) {
  const bool ours = pthread_equal(pthread_self(), launching_thread);
  if (number == SIGINT) {
    interrupted = true;
    outer_actions[SIGINT].sa_handler(SIGINT);
  } else if (number == TICK) {
    if (!ours) return;
    block_milliseconds = timed_block == block_serial ? block_milliseconds + TICK_MILLISECONDS : 0;
    timed_block = block_serial;
    void* code = in_kernel(context);
    if (code && interrupted) fault(code, "interrupted");
    if (code && block_milliseconds > most_block_milliseconds)
      fault(code, "endless loop? One block has run for %g s", most_block_milliseconds / 1e3);
  } else if (!ours || !in_fiber) {
    sigaction(number, &outer_actions[number], nullptr);  // the instruction runs again, for its rightful handler
  } else if (uintptr_t(fibers[running].stack) - uintptr_t(info->si_addr) <= GUARD_BYTES) {
    fault(in_kernel(context), "stack overflow: a thread has %zu KB in the emulator", STACK_BYTES >> 10);
  } else {
    fault(in_kernel(context), "the kernel crashed: %s", strsignal(number));
  }
}

class Guards {
  stack_t outer_stack;
  timer_t timer;
  bool timed;

  // Ctrl-C is passed on to Python's handler; any other arrangement for it is left alone.
  static bool applies(int number) {
    const struct sigaction& outer = outer_actions[number];
    return number != SIGINT ||
           !(outer.sa_flags & SA_SIGINFO || outer.sa_handler == SIG_DFL || outer.sa_handler == SIG_IGN);
  }

 public:
  explicit Guards(int patience_milliseconds) {
    launching_thread = pthread_self();
    interrupted = false, timed_block = 0, most_block_milliseconds = patience_milliseconds;
    alignas(64) static char memory[256 << 10];  // the fiber's own stack may be the one that is full
    const stack_t stack = {.ss_sp = memory, .ss_size = sizeof memory};
    sigaltstack(&stack, &outer_stack);
    struct sigaction action = {};
    action.sa_sigaction = on_signal;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER | SA_RESTART;  // a fault jumps out and never returns
    for (int number : GUARDED) {
      sigaction(number, nullptr, &outer_actions[number]);
      if (applies(number)) sigaction(number, &action, nullptr);
    }
    sigevent event = {};
    event.sigev_notify = SIGEV_THREAD_ID, event.sigev_signo = TICK, event._sigev_un._tid = syscall(SYS_gettid);
    const timespec tick = {0, TICK_MILLISECONDS * 1'000'000};
    const itimerspec every_tick = {tick, tick};
    // CPU time, so that a busy machine does not make a sound kernel look endless.
    timed = timer_create(CLOCK_THREAD_CPUTIME_ID, &event, &timer) == 0;
    if (timed) timer_settime(timer, 0, &every_tick, nullptr);
  }

  ~Guards() {
    if (timed) timer_delete(timer);
    for (int number : GUARDED)
      if (applies(number)) sigaction(number, &outer_actions[number], nullptr);
    sigaltstack(&outer_stack, nullptr);
  }
};

}  // namespace

extern "C" void emulator_trap(const char* reason) { fault(CALLER, "%s", reason); }
