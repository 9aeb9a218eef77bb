// What the files of tercel profile share.
#ifndef TERCEL_CLI_COMMANDS_PROFILE_H
#define TERCEL_CLI_COMMANDS_PROFILE_H

#include "formats/json.h"

Failure profile_write_html(const char *path, const char *model, const Json *profile);

#endif
