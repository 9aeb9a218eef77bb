// The tercel command: picks a subcommand and reports its failure.
#include <stdlib.h>
#include <string.h>

#include "commands/commands.h"
#include "output.h"
#include "system.h"

enum { EXIT_USAGE = 2 };

typedef struct Command {
  const char *name, *operands;
  CommandBit bit;
  size_t least_operands, most_operands;
  Failure (*run)(const Arguments *arguments);
  const char *help;
} Command;

static const Command COMMANDS[] = {
    {"run", "MODEL", RUN, 1, 1, command_run, "Runs a model on inputs from files."},
    {"test", "DIR...", TEST, 1, SIZE_MAX, command_test, "Checks cases in ONNX's test layout, or folders of them."},
    {"bench", "MODEL", BENCH, 1, 1, command_bench, "Times runs from call to completion."},
    {"profile", "MODEL", PROFILE, 1, 1, command_profile, "Times each kernel."},
    {"compile", "MODEL", COMPILE, 1, 1, command_compile, "Writes an engine, which every command takes as a MODEL."},
    {"inspect", "MODEL", INSPECT, 1, 1, command_inspect,
     "Shows inputs, outputs, plan, memory and what is unsupported."},
    {"devices", "", DEVICES, 0, 0, command_devices, "Lists the devices, says why a provider has none, or checks one."},
};

// Tokenisers, chat templates and HTTP come from Python's libraries, so these commands are in the Python package.
static const Command PYTHON_COMMANDS[] = {
    {.name = "chat", .operands = "FOLDER", .help = "Talks with a language model."},
    {.name = "serve", .operands = "FOLDER", .help = "Serves a language model by OpenAI's protocol."},
};

#define PYTHON_ADVICE "chat and serve need Python and Tercel's package with its extra: pip install '.[chat]'"

// The script keeps Python from importing anything from the working folder, which may be a downloaded model's.
static Failure hand_over_to_python(char **words) {
  static char script[] = "import sys\n"
                         "sys.path = [folder for folder in sys.path if folder]\n"
                         "try: from tercel.llm.commands import main\n"
                         "except ImportError as error: sys.exit(f\"tercel: {error}; " PYTHON_ADVICE "\")\n"
                         "sys.exit(main(sys.argv[1:]))";
  size_t count = 0;
  while (words[count]) count++;
  char *start[] = {"python3", "-c", script};
  char **line = reallocate(NULL, COUNT_OF(start) + count + 1, sizeof *line);
  memcpy(line, start, sizeof start);
  memcpy(line + COUNT_OF(start), words, (count + 1) * sizeof *line);
  system_replace_process(line);
  free(line);
  return text_of(PYTHON_ADVICE "\nThen run: python -m tercel %s", *words);
}

static void print_commands(FILE *stream, const Command *commands, size_t count) {
  for (const Command *command = commands; command < commands + count; command++)
    fprintf(stream, "  %-7s %-7s %s\n", command->name, command->operands, command->help);
}

static void print_overview(FILE *stream) {
  fputs("Tercel runs ONNX models on the GPU or the CPU.\n\nusage: tercel COMMAND [FLAG]...\n\n", stream);
  print_commands(stream, COMMANDS, COUNT_OF(COMMANDS));
  print_commands(stream, PYTHON_COMMANDS, COUNT_OF(PYTHON_COMMANDS));
  fputs("\n'tercel COMMAND --help' lists a command's flags. 'tercel --version' shows the version.\n", stream);
}

static int report(Failure failure, int status) {
  bool lost_output = fflush(stdout) != 0 || ferror(stdout);
  if (!failure && lost_output) failure = text_of("cannot write to standard output");
  if (!failure) return EXIT_SUCCESS;
  if (*failure) fputs("tercel: ", stderr);
  print_lines(stderr, failure);
  free(failure);
  return status;
}

static Failure check_operands(const Command *command, const Arguments *arguments) {
  Words operands = arguments->operands;
  if (arguments->op) return operands.count ? text_of("--op takes the place of a model") : NULL;
  if (arguments->sizes.count || arguments->types.count || arguments->providers.count)
    return text_of("--size, --types and --providers need --op");
  if (command->bit == DEVICES && !arguments->check && (arguments->provider || arguments->target))
    return text_of("--provider and --target need --check");
  if (operands.count < command->least_operands) return text_of("%s needs %s", command->name, command->operands);
  if (operands.count <= command->most_operands) return NULL;
  return text_of("unexpected argument '%s'", operands.items[command->most_operands]);
}

// A folder stands for the model in it, where language models are published with one.
static char *model_in_folder(const char *path) {
  static const char *const NAMES[] = {"model.onnx", "onnx/model.onnx", "decoder_model_merged.onnx",
                                      "onnx/decoder_model_merged.onnx"};
  for (size_t i = 0; system_is_folder(path) && i < COUNT_OF(NAMES); i++) {
    char *model = text_of("%s/%s", path, NAMES[i]);
    if (system_is_file(model)) return model;
    free(model);
  }
  return NULL;
}

static void print_log(void *unused, tercel_log_level level, const char *message) {
  (void)unused;
  fprintf(stderr, "tercel: %s: %s\n", level >= TERCEL_LOG_WARNING ? "warning" : "info", message);
}

static int execute(const Command *command, char **words) {
  Arguments arguments;
  int status = EXIT_SUCCESS;
  Failure misuse = arguments_parse(command->bit, words, &arguments);
  if (!misuse && !arguments.help) misuse = check_operands(command, &arguments);
  if (misuse) {
    append(&misuse, "\nSee 'tercel %s --help'.", command->name);
    status = report(misuse, EXIT_USAGE);
  } else if (arguments.help) {
    printf("usage: tercel %s [FLAG]... %s\n\n%s\n\n", command->name, command->operands, command->help);
    arguments_print_flags(command->bit);
  } else {
    if (arguments.verbose) tercel_set_logger(print_log, NULL);
    char *model =
        command->bit != TEST && arguments.operands.count ? model_in_folder(arguments.operands.items[0]) : NULL;
    if (model) arguments.operands.items[0] = model;
    status = report(command->run(&arguments), EXIT_FAILURE);
    free(model);
  }
  arguments_release(&arguments);
  return status;
}

int main(int argc, char **argv) {
  if (argc < 2) {
    print_overview(stderr);
    return EXIT_USAGE;
  }
  char **words = system_arguments(argv) + 1;
  for (const Command *command = COMMANDS; command < COMMANDS + COUNT_OF(COMMANDS); command++) {
    if (strcmp(*words, command->name) == 0) return execute(command, words + 1);
  }
  for (size_t i = 0; i < COUNT_OF(PYTHON_COMMANDS); i++) {
    if (strcmp(*words, PYTHON_COMMANDS[i].name) == 0) return report(hand_over_to_python(words), EXIT_FAILURE);
  }
  if (strcmp(*words, "--version") == 0)
    printf("tercel %s\n", tercel_version());
  else if (strcmp(*words, "--help") == 0 || strcmp(*words, "-h") == 0 || strcmp(*words, "help") == 0)
    print_overview(stdout);
  else
    return report(text_of("unknown command '%s'\nSee 'tercel --help'.", *words), EXIT_USAGE);
  return report(NULL, EXIT_FAILURE);
}
