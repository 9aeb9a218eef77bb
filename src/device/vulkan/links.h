// Links, Vulkan's stand-in for programmatic dependent launch. A pipeline barrier drains the GPU before the next
// dispatch may start. Where the driver starts workgroups in the order of their dispatches, short kernels need none:
//
//     earlier wave:   ... work, store results | add 1 to the wave's counter, in each workgroup
//     later wave:     start, load weights     | wait until the counter has them all | work ...
//
// A wave is a run of launches without a hazard among them. A waiting group takes room only from later ones, so it
// cannot block those that it waits for. The first launch of a basic block clears the counters, and a barrier follows
// it.
//
// Vulkan does not promise that order, so a group that waits for too long gives up. It sets a flag, tells the host, and
// ends without its work and without its signal. Later groups that wait end too. Those behind a barrier heed the flag
// only if stale data could make them do harm. The host then repeats the run with barriers (vulkan_settle).
#ifndef TERCEL_DEVICE_VULKAN_LINKS_H
#define TERCEL_DEVICE_VULKAN_LINKS_H

#include "device/common/watchdog.h"
#include "device/vulkan/device.h"

typedef struct LaunchOrder {
  bool starts_wave, follows_barrier;
  uint32_t wave;             // the number of its counters, which lie after those that it awaits
  uint32_t awaited, cleared; // the groups that it waits for, and the counters that it clears
  bool signals, heeds_stall;
} LaunchOrder;

// The launches of a basic block.
typedef struct LinkedBlock {
  const VulkanProgram *program;
  int count;
  const BoundLaunch *launches;
  const LaunchShare *shares;
  LaunchOrder *orders;
  bool may_follow_links; // those of another block, or of an earlier trip
} LinkedBlock;

typedef enum LinkUse { LINK_WAVES, SEPARATE_WAVES, SEPARATE_LAUNCHES } LinkUse;

// Whether all launches that must not run after a stall can heed it.
bool links_can_stop(const VulkanProgram *program);
// Completes the orders, of which `starts_wave` is given. Returns the bytes of the counters, or 0 if none are used.
int64_t links_choose(const LinkedBlock *block, LinkUse use);

#endif
