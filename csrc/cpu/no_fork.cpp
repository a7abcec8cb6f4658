#include "cpu/no_fork.h"

#include <pthread.h>

namespace tbegen::cpu {
namespace {

// Of a kind with which a stream of lookups cannot starve the fork.
pthread_rwlock_t fork_lock = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;

// Handlers prepare in reverse order, so the worker's, which comes later, has emptied its queue.
[[maybe_unused]] const int fork_lock_handlers = pthread_atfork(
    [] { pthread_rwlock_wrlock(&fork_lock); }, [] { pthread_rwlock_unlock(&fork_lock); },
    [] { fork_lock = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP; });

}  // namespace

NoFork::NoFork() { pthread_rwlock_rdlock(&fork_lock); }
NoFork::~NoFork() { pthread_rwlock_unlock(&fork_lock); }

}  // namespace tbegen::cpu
