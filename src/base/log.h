// Messages for the application's logger. With none set, a call formats nothing.
#ifndef TERCEL_BASE_LOG_H
#define TERCEL_BASE_LOG_H

#include <tercel.h>

#include "base/error.h"

void log_set(tercel_logger logger, void *user);
// Never fails. Control characters are escaped, as messages may quote names from a model.
void log_message(tercel_log_level level, const char *format, ...) PRINTF_LIKE(2, 3);

#endif
