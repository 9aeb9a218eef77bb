// Preloaded, this hides AVX-512, VNNI and AMX from a process, for which Linux then traps each cpuid.
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <signal.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

enum { CPUID_INSTRUCTION = 0xa20f, FEATURE_LEAF = 7 };

static void answer_cpuid(int number, siginfo_t *details, void *context) {
  (void)details;
  greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
  if (*(const uint16_t *)registers[REG_RIP] != CPUID_INSTRUCTION) { // NOLINT(performance-no-int-to-ptr)
    signal(number, SIG_DFL);
    return;
  }
  unsigned leaf = (unsigned)registers[REG_RAX], part = (unsigned)registers[REG_RCX], eax, ebx, ecx, edx;
  syscall(SYS_arch_prctl, ARCH_SET_CPUID, 1);
  __cpuid_count(leaf, part, eax, ebx, ecx, edx);
  syscall(SYS_arch_prctl, ARCH_SET_CPUID, 0);
  if (leaf == FEATURE_LEAF && part == 0) ebx &= ~0xdc230000U, ecx &= ~0x5842U, edx &= ~0x3c00100U;
  if (leaf == FEATURE_LEAF && part == 1) eax = edx = 0;
  registers[REG_RAX] = eax, registers[REG_RBX] = ebx, registers[REG_RCX] = ecx, registers[REG_RDX] = edx;
  registers[REG_RIP] += 2;
}

__attribute__((constructor)) static void hide_extensions(void) {
  sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = answer_cpuid, .sa_flags = SA_SIGINFO}, NULL);
  syscall(SYS_arch_prctl, ARCH_SET_CPUID, 0);
}
