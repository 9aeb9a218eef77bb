// Unwinding: longjmp on native hosts, and JavaScript exceptions under WebAssembly.
#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/escape.h"

// Messages quote names from models, and end up on terminals. Only one whose format has several lines may have them.
void fail(ErrorCode code, const char *format, ...) {
  Error error = {.code = code};
  char raw[sizeof error.message];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(raw, sizeof raw, format, arguments);
  va_end(arguments);
  escape_text(raw, strchr(format, '\n') ? ESCAPE_LINES : ESCAPE_LINE, error.message, sizeof error.message);
  rethrow(&error);
}

#ifdef __wasm__
#include "base/os/web.h"

// JavaScript's exceptions stand in for longjmp. A call that is suspended returns through web_catch, and enters it
// again.
WEB_IMPORT(core, catch) bool web_catch(void (*body)(void *context), void *context);
WEB_IMPORT(core, throw) _Noreturn void web_throw(void);

static Error *innermost;

// An exception skips the epilogues that move the stack pointer back, so this function needs a frame of its own.
__attribute__((noinline)) bool try_call(void (*body)(void *context), void *context, Error *error) {
  Error *volatile outer = innermost;
  innermost = error;
  bool succeeded = web_catch(body, context);
  innermost = outer;
  return succeeded;
}

__attribute__((noinline)) void fail_check(const char *file, int line) {
  fail(ERROR_INTERNAL, "internal error in %s, at line %d", file, line);
}

void rethrow(const Error *error) {
  *innermost = *error;
  web_throw();
}
#else
#include <setjmp.h>

typedef struct Trap {
  jmp_buf jump;
  Error *error;
} Trap;

static _Thread_local Trap *innermost;

bool try_call(void (*body)(void *context), void *context, Error *error) {
  Trap *const outer = innermost;
  Trap trap = {.error = error};
  if (setjmp(trap.jump)) {
    innermost = outer;
    return false;
  }
  innermost = &trap;
  body(context);
  innermost = outer;
  return true;
}

void rethrow(const Error *error) {
  *innermost->error = *error;
  longjmp(innermost->jump, 1);
}
#endif
