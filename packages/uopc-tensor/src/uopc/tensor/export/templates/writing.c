/* ---- Writing weights, whole or not at all. The old file's links and permissions stay. ---- */

static bool put_weights(FILE *file, const char *weights) {
    size_t checked_from = LENGTH_BYTES + CHECKED_FROM, rest = sizeof saved_header - 1 - checked_from;
    Checksum sum;
    char digits[DIGITS + 1];
    start_checksum(&sum);
    add_to_checksum(&sum, saved_header + checked_from, rest);
    for (int at = 0; at < STORED; at++)
        add_to_checksum(&sum, weights + stored[at].offset, stored[at].nbytes);
    spell_checksum(&sum, digits);
    fwrite(saved_header, 1, checked_from - DIGITS, file);
    fwrite(digits, 1, DIGITS, file);
    fwrite(saved_header + checked_from, 1, rest, file);
    for (int at = 0; at < STORED; at++)
        fwrite(weights + stored[at].offset, 1, stored[at].nbytes, file);
    return !fflush(file) && !ferror(file);
}

enum { PATH_BYTES = 4096 };

#ifdef HAS_POSIX

enum { MAX_LINKS = 40, MAX_TRIES = 100, ACCESS_LIST_BYTES = 8192 };

/* `result` becomes the path of `name` in the folder that has `path`. It may be `path`. */
static bool beside(char *result, const char *path, const char *name) {
    const char *slash = *name == '/' ? NULL : strrchr(path, '/');
    size_t folder = slash ? (size_t)(slash - path) + 1 : 0, size = strlen(name) + 1;
    if (folder + size > PATH_BYTES) return false;
    memmove(result, path, folder);
    memcpy(result + folder, name, size);
    return true;
}

/* The file that `path` leads to, which need not exist. */
static bool follow_links(char *target, const char *path) {
    char next[PATH_BYTES];
    if (!beside(target, "", path)) return false;
    for (int links = 0; links < MAX_LINKS; links++) {
        ssize_t length = readlink(target, next, PATH_BYTES - 1);
        if (length < 0) return errno == EINVAL || errno == ENOENT;
        next[length] = 0;
        if (!beside(target, target, next)) return false;
    }
    return false;
}

/* A user can give a file only to their own groups, and some file systems have no owners at all. */
static void copy_permissions(const char *path, const struct stat *old, int descriptor) {
    struct stat now;
    bool same_group = !fchown(descriptor, old->st_uid, old->st_gid)
        || !fchown(descriptor, (uid_t)-1, old->st_gid)
        || (!fstat(descriptor, &now) && now.st_gid == old->st_gid);
#ifdef __linux__
    const char *key = "system.posix_acl_access";
    char list[ACCESS_LIST_BYTES];
    ssize_t size = same_group ? getxattr(path, key, list, sizeof list) : -1;
    fremovexattr(descriptor, key); /* What the folder gives to new files. */
    if (size > 0) fsetxattr(descriptor, key, list, (size_t)size, 0);
#else
    (void)path;
#endif
    mode_t mode = old->st_mode & 07777; /* Another group gets no more than everyone had. */
    fchmod(descriptor, same_group ? mode : mode & (~070u | (mode & 07) << 3));
}

/* A new file under a name that nobody else is using. Returns its descriptor. */
static int create_beside(char *temporary, const char *target, mode_t mode) {
    unsigned long long number = (unsigned long long)getpid() << 40 ^ (uintptr_t)temporary;
    for (int tries = 0; tries < MAX_TRIES; tries++) {
        char name[32];
        snprintf(name, sizeof name, ".uopc-%016llx.tmp", number++);
        if (!beside(temporary, target, name)) break;
        int descriptor = open(temporary, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
        if (descriptor >= 0 || errno != EEXIST) return descriptor;
    }
    return -1;
}

static bool replace_file(const char *path, const char *weights) {
    struct stat old;
    bool exists = !stat(path, &old);
    if (exists && !S_ISREG(old.st_mode)) { /* A pipe or a device has no contents to lose. */
        FILE *stream = fopen(path, "wb");
        bool sent = stream && put_weights(stream, weights);
        return stream && !fclose(stream) && sent;
    }
    char target[PATH_BYTES], temporary[PATH_BYTES];
    if (!follow_links(target, path) || (exists && access(target, W_OK))) return false;
    int descriptor = create_beside(temporary, target, exists ? 0600 : 0666);
    if (descriptor < 0) return false;
    if (exists) copy_permissions(target, &old, descriptor);
    FILE *file = fdopen(descriptor, "wb");
    bool written = file && put_weights(file, weights) && !fsync(descriptor);
    if ((file ? fclose(file) : close(descriptor)) || !written || rename(temporary, target)) {
        remove(temporary);
        return false;
    }
    /* Make the rename outlast a power cut, where the file system can. */
    if (beside(target, target, ".") && (descriptor = open(target, O_RDONLY | O_CLOEXEC)) >= 0) {
        fsync(descriptor);
        close(descriptor);
    }
    return true;
}

#else

static bool replace_file(const char *path, const char *weights) {
    char temporary[PATH_BYTES];
    if (snprintf(temporary, PATH_BYTES, "%s.partial", path) >= PATH_BYTES) return false;
    FILE *file = fopen(temporary, "wb");
    bool written = file && put_weights(file, weights);
    if (file && !fclose(file) && written && !rename(temporary, path)) return true;
    remove(temporary);
    return false;
}

#endif

