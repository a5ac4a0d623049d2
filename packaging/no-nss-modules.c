/* glibc loads the modules that /etc/nsswitch.conf names even into a static binary, and they crash it. So names are only
 * looked up in the sources that are built in. */

#include <nss.h>

__attribute__((constructor)) static void use_built_in_sources(void) {
    const char *databases[] = {"passwd", "group", "initgroups", "services", "protocols", "networks", "ethers"};
    for (unsigned index = 0; index < sizeof databases / sizeof *databases; index++) {
        __nss_configure_lookup(databases[index], "files");
    }
    __nss_configure_lookup("hosts", "files dns");
}
