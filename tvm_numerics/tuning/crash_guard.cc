// Linked into each remote candidate. TVM's RPC server stops serving for good when a session's
// process ends with an error, so a crash must end it with status 0. The client sees it hang up.
#include <signal.h>
#include <unistd.h>

static void leave_quietly(int) { _exit(0); }

__attribute__((constructor)) static void guard_session() {
  const int crashes[] = {SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGTRAP};
  for (int crash : crashes) signal(crash, leave_quietly);
}
