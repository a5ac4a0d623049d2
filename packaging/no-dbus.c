/* Takes the place of libpcap's D-Bus module in the static binary: it has no device, and claims none. */

int dbus_findalldevs(void *devices, char *error) {
    return 0;
}

void *dbus_create(const char *device, char *error, int *is_ours) {
    *is_ours = 0;
    return 0;
}
