// A lowering and its row's signature cannot drift apart.
#include "onnx/lower/account.h"
#include "unit.h"

static const Operator ROW = {"Op", "", 1, 1, NULL, 0, "X ~C rest* -> Y : alpha ~hint fixed=1 mode=a|b !packed"};
static const Operator UNARY = {"Op", "", 1, 1, NULL, 0, "X -> Y"};

static const OnnxAttribute ATTRIBUTES[] = {
    {"alpha", 1, .ints = (const int64_t[]){2}},  {"hint", 1, .ints = (const int64_t[]){2}},
    {"fixed", 1, .ints = (const int64_t[]){1}},  {"mode", 1, .strings = (const Bytes[]){{(const uint8_t *)"b", 1}}},
    {"__note", 1, .ints = (const int64_t[]){2}},
};

static const OnnxNode NODE = {.op = "Op",
                              .domain = "",
                              .opset = 1,
                              .input_count = 4,
                              .inputs = (const int[]){0, 1, -1, 2},
                              .attribute_count = COUNT_OF(ATTRIBUTES),
                              .attributes = ATTRIBUTES};

static void close_account(void *account) { account_close(account); }
static void ask_for_input(void *account) { account_has_input(account, 1); }
static void read_attribute(void *account) { account_read_attribute(account, "beta"); }

static void all_that_matters_must_be_read(Arena *arena) {
  Account *account = account_open(arena, &ROW, &NODE);
  EXPECT(account_has_input(account, 0) && account_has_attribute(account, "alpha"));
  EXPECT(fails_with(close_account, account, "input 0"));
  EXPECT(account_read_input(account, 0) == 0);
  EXPECT(fails_with(close_account, account, "input 3"));
  EXPECT(account_read_input(account, 3) == 2);
  EXPECT(fails_with(close_account, account, "attribute 'alpha'"));
  EXPECT(account_read_attribute(account, "alpha") == ATTRIBUTES);
  EXPECT(fails_with(close_account, account, "attribute 'mode'"));
  EXPECT(account_read_choice(account, "mode") == 1);
  account_close(account);
}

static void only_what_is_declared_can_be_read(Arena *arena) {
  Account *account = account_open(arena, &UNARY, &NODE);
  EXPECT(fails_with(ask_for_input, account, "input 1 is read, but"));
  EXPECT(fails_with(read_attribute, account, "attribute 'beta' is read, but"));
}

UNIT_MAIN(TEST(all_that_matters_must_be_read), TEST(only_what_is_declared_can_be_read))
