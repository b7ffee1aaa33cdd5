// One call of a launcher, and the ways out of it when a rule is broken.
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <ucontext.h>

#include "machine.h"

namespace bangsim {

Machine machine;

namespace {

constexpr int kSignals[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP};
struct sigaction previous_actions[NSIG];
stack_t previous_stack;
char signal_stack[1 << 17];  // The fault may be a stack overflow.
pthread_t runner;
sigjmp_buf exit_point;

void on_signal(int number, siginfo_t*, void* context) {
  if (!machine.running || !pthread_equal(pthread_self(), runner)) {
    // Another thread's fault is none of ours.
    sigaction(number, &previous_actions[number], nullptr);
    raise(number);
    return;
  }
  [[maybe_unused]] const mcontext_t& registers = static_cast<ucontext_t*>(context)->uc_mcontext;
  machine.operation = nullptr;
  machine.line = Line(0);
#if defined(__x86_64__)
  machine.address = reinterpret_cast<void*>(registers.gregs[REG_RIP]);
#elif defined(__aarch64__)
  machine.address = reinterpret_cast<void*>(registers.pc);
#endif
  fail("%s", number == SIGFPE                        ? "an integer division overflows"
             : number == SIGSEGV || number == SIGBUS ? "an access is outside all memory, or the stack is full"
                                                     : "the code ran into a trap");
}

void catch_signals() {
  runner = pthread_self();
  stack_t stack = {};
  stack.ss_sp = signal_stack;
  stack.ss_size = sizeof signal_stack;
  sigaltstack(&stack, &previous_stack);
  struct sigaction action = {};
  action.sa_sigaction = on_signal;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  for (int number : kSignals) sigaction(number, &action, &previous_actions[number]);
}

void release_signals() {
  for (int number : kSignals) sigaction(number, &previous_actions[number], nullptr);
  sigaltstack(&previous_stack, nullptr);
}

}  // namespace

cnrtQueue_t the_queue() { return reinterpret_cast<cnrtQueue_t>(&machine); }

void fail(const char* format, ...) {
  Report& report = machine.report;
  int used = 0;
  if (machine.operation) used = snprintf(report.message, sizeof report.message, "%s: ", machine.operation);
  va_list values;
  va_start(values, format);
  vsnprintf(report.message + used, sizeof report.message - used, format, values);
  va_end(values);
  if (machine.launch) snprintf(report.kernel, sizeof report.kernel, "%s", machine.launch->kernel);
  report.line = int(machine.line);
  report.address = reinterpret_cast<uintptr_t>(machine.address);
  report.task = machine.task;
  siglongjmp(exit_point, 1);
}

// Leaves a message in the report if a rule was broken. The caller makes sure that runs take turns.
extern "C" void bangsim_run(const Run* run, Report* report) {
  machine = Machine{*run};
  machine.task = -1;
  forget_store();
  catch_signals();
  if (!sigsetjmp(exit_point, 1)) {
    machine.running = true;
    prepare_buffers();
    cnrtRet_t status = machine.entry(the_queue(), machine.dims, machine.buffers);
    machine.operation = nullptr;
    machine.line = Line(0);
    machine.address = nullptr;
    if (status != cnrtSuccess) fail("it returned error %d", int(status));
  }
  machine.running = false;
  release_signals();
  for (int i = 0; i < machine.region_count; ++i) free(machine.regions[i].writers);
  *report = machine.report;
}

}  // namespace bangsim
