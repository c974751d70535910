/* A simulated libnvidia-ml. It answers from the folder `simulated` beside it: a folder for each GPU,
 * a file for each fact. A missing file is NOT_SUPPORTED, and a file `error` is that folder's answer
 * to every call. A handle is a folder's path, and is never freed.
 *
 * It includes no headers, so that a bare compiler is enough to build it. */

typedef unsigned long size_t;
typedef struct { const char *file; void *base, *symbol, *address; } library_info;
int dladdr(void *, library_info *), access(const char *, int), open(const char *, int, ...), close(int);
int snprintf(char *, size_t, const char *, ...), sscanf(const char *, const char *, ...);
int strcmp(const char *, const char *), usleep(unsigned);
long read(int, void *, size_t), lseek(int, long, int);
char *strdup(const char *), *strrchr(const char *, int);
void *malloc(size_t), free(void *);
unsigned long long strtoull(const char *, char **, int);

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, TIMEOUT = 10 };
enum { PATH = 4096, GPUS = 64, MIGS = 7, XID_EVENT = 8, STEP = 100 };
typedef const char *handle;
typedef struct { char legacy_id[16]; unsigned domain, bus, device, pci_id, subsystem; char id[32]; } pci_info;
typedef struct { unsigned long long total, free, used; } memory_info;
typedef struct { handle gpu; unsigned long long type, data; unsigned gpu_instance, compute_instance; } event;
typedef struct {
    unsigned id, scope;
    long long time, latency;
    unsigned type, result;
    union { unsigned number; double widest; } value;
} field_value;

static char top[PATH];

static int read_file(handle folder, const char *name, char *out, unsigned size) {
    char path[PATH];
    snprintf(path, PATH, "%s/%s", folder, name);
    int file = open(path, 0);
    if (file < 0) return NOT_SUPPORTED;
    long length = read(file, out, size);
    close(file);
    out[length > 0 ? length - 1 : 0] = 0; /* in place of the newline */
    return SUCCESS;
}

static int text(handle folder, const char *name, char *out, unsigned size) {
    char code[16];
    if (read_file(folder, "error", code, sizeof code) == SUCCESS) return strtoull(code, 0, 10);
    return read_file(folder, name, out, size);
}

static int number(handle folder, const char *name, unsigned *out) {
    char digits[32];
    int result = text(folder, name, digits, sizeof digits);
    if (result == SUCCESS) *out = strtoull(digits, 0, 10);
    return result;
}

static handle child(handle folder, const char *kind, unsigned index) {
    char path[PATH];
    snprintf(path, PATH, "%s/%s%u", folder, kind, index);
    return access(path, 0) == 0 ? strdup(path) : 0;
}

int nvmlInitWithFlags(unsigned flags) {
    library_info self;
    char version[80];
    dladdr(top, &self);
    snprintf(top, PATH, "%.*s/simulated", (int)(strrchr(self.file, '/') - self.file), self.file);
    return text(top, "version", version, sizeof version);
}

int nvmlSystemGetDriverVersion(char *out, unsigned size) { return text(top, "version", out, size); }

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = 0;
    for (unsigned minor = 0; minor < GPUS; minor++) *count += child(top, "gpu", minor) != 0;
    return SUCCESS;
}

/* Indexes count down while minors count up. They differ on real machines too. */
int nvmlDeviceGetHandleByIndex_v2(unsigned index, handle *out) {
    for (unsigned minor = GPUS; minor-- > 0;)
        if ((*out = child(top, "gpu", minor)) && index-- == 0) return SUCCESS;
    return INVALID_ARGUMENT;
}

int nvmlDeviceGetName(handle gpu, char *out, unsigned size) { return text(gpu, "name", out, size); }
int nvmlDeviceGetUUID(handle gpu, char *out, unsigned size) { return text(gpu, "uuid", out, size); }
int nvmlDeviceGetMinorNumber(handle gpu, unsigned *out) { return number(gpu, "minor", out); }

int nvmlDeviceGetMemoryInfo(handle gpu, memory_info *out) {
    char digits[32];
    int result = text(gpu, "memory", digits, sizeof digits);
    if (result != SUCCESS) return result;
    out->total = strtoull(digits, 0, 10);
    out->used = text(gpu, "used", digits, sizeof digits) == SUCCESS ? strtoull(digits, 0, 10) : 0;
    out->free = out->total - out->used;
    return result;
}

int nvmlDeviceGetPciInfo_v3(handle gpu, pci_info *out) {
    char address[32];
    unsigned function;
    int result = text(gpu, "address", address, sizeof address);
    if (result != SUCCESS) return result;
    sscanf(address, "%x:%x:%x.%x", &out->domain, &out->bus, &out->device, &function);
    snprintf(out->id, sizeof out->id, "%08X:%02X:%02X.%X", out->domain, out->bus, out->device, function);
    number(gpu, "pci_id", &out->pci_id);
    return SUCCESS;
}

int nvmlDeviceGetNvLinkState(handle gpu, unsigned link, unsigned *active) {
    *active = 1;
    return child(gpu, "link", link) ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetNvLinkRemoteDeviceType(handle gpu, unsigned link, unsigned *out) {
    return number(child(gpu, "link", link), "type", out);
}

int nvmlDeviceGetNvLinkRemotePciInfo_v2(handle gpu, unsigned link, pci_info *out) {
    return nvmlDeviceGetPciInfo_v3(child(gpu, "link", link), out);
}

int nvmlDeviceGetMigMode(handle gpu, unsigned *current, unsigned *pending) {
    number(gpu, "mig_mode", pending);
    return number(gpu, "mig_mode", current);
}

int nvmlDeviceGetCudaComputeCapability(handle gpu, unsigned *major, unsigned *minor) {
    number(gpu, "compute_minor", minor);
    return number(gpu, "compute_major", major);
}

int nvmlSystemGetCudaDriverVersion(unsigned *out) { return number(top, "cuda", out); }

int nvmlDeviceGetMaxMigDeviceCount(handle gpu, unsigned *out) {
    *out = MIGS;
    return SUCCESS;
}

int nvmlDeviceGetMigDeviceHandleByIndex(handle gpu, unsigned index, handle *out) {
    return (*out = child(gpu, "mig", index)) ? SUCCESS : NOT_FOUND;
}

int nvmlDeviceGetGpuInstanceId(handle mig, unsigned *out) { return number(mig, "gpu_instance", out); }
int nvmlDeviceGetComputeInstanceId(handle mig, unsigned *out) { return number(mig, "compute_instance", out); }

/* Multiprocessors, five kinds of engine, and the slices of the two instances. */
int nvmlDeviceGetAttributes_v2(handle mig, unsigned *out) {
    int result = number(mig, "slices", &out[6]);
    out[0] = 14 * out[6];
    out[1] = out[7] = out[6];
    return result;
}

/* Usage. The file `processes` has a line for each: its ID, its bytes, and how busy it is in percent. */

typedef struct { unsigned pid; unsigned long long bytes; unsigned gpu_instance, compute_instance; } process_info;
typedef struct { unsigned pid; unsigned long long time; unsigned sm, memory, encoder, decoder; } process_sample;

static int processes(handle gpu, unsigned *count, process_info *infos, process_sample *samples) {
    char lines[PATH], *at = lines;
    unsigned found = 0, room = infos || samples ? *count : 0;
    int result = text(gpu, "processes", lines, sizeof lines);
    if (result != SUCCESS) return result;
    for (unsigned pid; (pid = strtoull(at, &at, 10)); found++) {
        unsigned long long bytes = strtoull(at, &at, 10);
        unsigned busy = strtoull(at, &at, 10);
        if (found < room && infos) infos[found] = (process_info){pid, bytes, -1, -1};
        if (found < room && samples) samples[found] = (process_sample){pid, 1, busy};
    }
    *count = found;
    return found > room ? INSUFFICIENT_SIZE : SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v3(handle gpu, unsigned *count, process_info *out) {
    return processes(gpu, count, out, 0);
}

int nvmlDeviceGetProcessUtilization(handle gpu, process_sample *out, unsigned *count, unsigned long long since) {
    int result = processes(gpu, count, 0, out);
    return result == SUCCESS && !*count ? NOT_FOUND : result;
}

int nvmlDeviceGetUtilizationRates(handle gpu, unsigned *out) {
    number(gpu, "busy", &out[1]);
    return number(gpu, "busy", &out[0]);
}

int nvmlDeviceGetPowerUsage(handle gpu, unsigned *out) { return number(gpu, "power", out); }
int nvmlDeviceGetClockInfo(handle gpu, unsigned kind, unsigned *out) { return number(gpu, "clock", out); }

/* Health. */

int nvmlDeviceGetHandleByPciBusId_v2(const char *wanted, handle *out) {
    char address[32];
    for (unsigned minor = 0; minor < GPUS; minor++)
        if ((*out = child(top, "gpu", minor)) && read_file(*out, "address", address, sizeof address) == SUCCESS &&
            !strcmp(address, wanted))
            return text(*out, "address", address, sizeof address);
    return NOT_FOUND;
}

int nvmlDeviceGetTemperature(handle gpu, unsigned sensor, unsigned *out) { return number(gpu, "temperature", out); }
int nvmlDeviceGetTemperatureThreshold(handle gpu, unsigned kind, unsigned *out) { return number(gpu, "slowdown", out); }
int nvmlDeviceGetRetiredPagesPendingStatus(handle gpu, unsigned *out) { return number(gpu, "pages_pending", out); }

int nvmlDeviceGetTotalEccErrors(handle gpu, unsigned type, unsigned counter, unsigned long long *out) {
    unsigned count = 0;
    int result = number(gpu, "ecc_errors", &count);
    *out = count;
    return result;
}

int nvmlDeviceGetRemappedRows(handle gpu, unsigned *corrected, unsigned *uncorrected, unsigned *pending, unsigned *failed) {
    number(gpu, "remap_failed", failed);
    number(gpu, "remap_pending", uncorrected);
    return number(gpu, "remap_pending", pending);
}

int nvmlDeviceGetFieldValues(handle gpu, int count, field_value *fields) {
    for (int n = 0; n < count; n++)
        fields[n].result = fields[n].id == 230 ? number(gpu, "recovery_action", &fields[n].value.number) : NOT_SUPPORTED;
    return SUCCESS;
}

/* An event set has one GPU. Its events are the lines that are added to its file `xids`, of five bytes each. */
typedef struct { handle gpu; int file; } event_set;

int nvmlEventSetCreate(event_set **set) {
    *set = malloc(sizeof **set);
    return SUCCESS;
}

int nvmlEventSetFree(event_set *set) {
    free(set);
    return SUCCESS;
}

int nvmlDeviceRegisterEvents(handle gpu, unsigned long long types, event_set *set) {
    char path[PATH];
    snprintf(path, PATH, "%s/xids", gpu);
    *set = (event_set){gpu, open(path, 0)};
    return lseek(set->file, 0, 2) < 0 ? NOT_SUPPORTED : SUCCESS;
}

int nvmlEventSetWait_v2(event_set *set, event *out, unsigned milliseconds) {
    char line[6] = {0};
    for (unsigned waited = 0; read(set->file, line, 5) != 5; waited += STEP) {
        if (waited >= milliseconds) return TIMEOUT;
        usleep(1000 * STEP);
    }
    *out = (event){set->gpu, XID_EVENT, strtoull(line, 0, 10), -1, -1};
    return SUCCESS;
}
