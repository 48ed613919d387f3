/* Lets a test double call d4r_double_hooks.py in the Python process that loaded it. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

static void *python_hook(const char *name) {
    int (*lock)(void) = dlsym(RTLD_DEFAULT, "PyGILState_Ensure");
    void (*unlock)(int) = dlsym(RTLD_DEFAULT, "PyGILState_Release");
    int (*run)(const char *) = dlsym(RTLD_DEFAULT, "PyRun_SimpleString");
    void *volatile hook = NULL;
    char code[8192];
    snprintf(code, sizeof code,
             "import sys; sys.path.append(r'%s'); import d4r_double_hooks\n"
             "d4r_double_hooks.install('%s', %lu)",
             HOOKS_FOLDER, name, (unsigned long)&hook);
    int state = lock();
    run(code);
    unlock(state);
    if (!hook) abort();
    return hook;
}
