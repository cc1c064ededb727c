/*
 * Opens each library named, looks up the symbol that follows it, and prints the file that holds
 * that symbol. Then it closes them all and does the same again.
 */

#include <dlfcn.h>
#include <err.h>
#include <stdio.h>

int main(int argc, char **argv)
{
    void *handles[argc];
    Dl_info found;

    for (int round = 0; round < 2; round++) {
        for (int i = 1; i + 1 < argc; i += 2) {
            handles[i] = dlopen(argv[i], RTLD_NOW | RTLD_LOCAL);
            if (!handles[i] || !dladdr(dlsym(handles[i], argv[i + 1]), &found)) {
                errx(1, "%s", dlerror());
            }
            puts(found.dli_fname);
        }
        for (int i = 1; i + 1 < argc; i += 2) {
            dlclose(handles[i]);
        }
    }
    return 0;
}
