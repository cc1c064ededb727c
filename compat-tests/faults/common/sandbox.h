/* The restrictions that container runtimes put on a process, applied to this one. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

/* Makes process_vm_readv and process_vm_writev fail with EPERM, in every thread. */
void deny_cross_memory_attach(void);
void drop_capabilities(void);
/* Fails, changing nothing, in a user namespace that does not map `user`. */
bool become_user(uid_t user);
void limit_descriptors(long count);

void own_user_namespace(bool map_user);
/* Returns in a child that is process 1. The caller stays behind to pass on its exit status. */
void own_pid_namespace(void);
/* Hides a directory from this process and its later children, behind an empty one. */
void own_directory(const char *path);

/* Joins the network and mount namespaces of the process that the option peer_host names, if any. */
void move_to_peer_host(void);
