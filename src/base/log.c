// Formats messages and hands them to the application's logger.
#include "base/log.h"

#include <stdarg.h>
#include <stdio.h>

#include "base/escape.h"
#include "base/spin_lock.h"

enum { MESSAGE_BYTES = 1024 };

typedef struct Logger {
  tercel_logger function;
  void *user;
} Logger;

static SpinLock logger_lock; // keeps the function and its argument together
static Logger current_logger;

void log_set(tercel_logger logger, void *user) {
  spin_lock(&logger_lock);
  current_logger = (Logger){logger, user};
  spin_unlock(&logger_lock);
}

void log_message(tercel_log_level level, const char *format, ...) {
  spin_lock(&logger_lock);
  Logger logger = current_logger;
  spin_unlock(&logger_lock);
  if (!logger.function) return;
  char raw[MESSAGE_BYTES], message[MESSAGE_BYTES];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(raw, sizeof raw, format, arguments);
  va_end(arguments);
  escape_text(raw, ESCAPE_LINE, message, sizeof message);
  logger.function(logger.user, level, message);
}
