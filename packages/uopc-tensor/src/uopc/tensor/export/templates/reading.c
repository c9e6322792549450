/* ---- Reading weights: any safetensors file that has their names, dtypes and shapes. ---- */

/* A file is the length of a JSON header in 8 bytes, that header, and the elements. If uopc wrote
 * it, the header starts with `opening` and then has the CRC-32 of all that follows. */
enum { LENGTH_BYTES = 8, DIGITS = 8, CHECKED_FROM = sizeof opening - 1 + DIGITS };

/* Exports of version 1 have the same checksum, further on. */
static const char old_opening[] = "{\"__metadata__\":{\"uopc.export\":\"1\",";
enum { OLD_CHECKED_FROM = 96 };

typedef struct { uint32_t table[256], bits; } Checksum;

static void start_checksum(Checksum *sum) {
    sum->bits = 0xFFFFFFFF;
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t bits = byte;
        for (int bit = 0; bit < 8; bit++) bits = bits >> 1 ^ (bits & 1 ? 0xEDB88320 : 0);
        sum->table[byte] = bits;
    }
}

static void add_to_checksum(Checksum *sum, const char *bytes, size_t size) {
    uint32_t bits = sum->bits;
    while (size--) bits = sum->table[(bits ^ (unsigned char)*bytes++) & 255] ^ bits >> 8;
    sum->bits = bits;
}

static void spell_checksum(const Checksum *sum, char digits[DIGITS + 1]) {
    snprintf(digits, DIGITS + 1, "%08x", (unsigned)~sum->bits);
}

/* Where the file has one of the `stored` tensors. */
typedef struct { const Stored *tensor; uint64_t start; } Span;

/* The text ends with a zero, which nothing accepts, so `at` cannot pass it. Nothing recurses. */
typedef struct {
    char *at;
    bool failed, from_uopc, is_checkpoint;
    uint64_t total, end; /* Of all the file's tensors: their bytes, and where the last one ends. */
    Span *spans;
} Parser;

static bool starts_with(const char *text, const char *start) {
    return !strncmp(text, start, strlen(start));
}

static bool parse_if(Parser *parser, const char *token) {
    parser->at += strspn(parser->at, " \t\r\n");
    if (parser->failed || !starts_with(parser->at, token)) return false;
    parser->at += strlen(token);
    return true;
}

static bool parse(Parser *parser, const char *token) {
    if (!parse_if(parser, token)) parser->failed = true;
    return !parser->failed;
}

/* Repeats the next statement for each item of a list or an object. */
#define FOR_EACH_ITEM(parser, start, end) \
    for (bool more = parse(parser, start) && !parse_if(parser, end); more; \
         more = !parse_if(parser, end) && parse(parser, ","))

static uint64_t parse_number(Parser *parser) {
    enum { MAX_DIGITS = 18 }; /* So that a sum of two cannot overflow. */
    size_t digits = parse(parser, "") ? strspn(parser->at, "0123456789") : 0;
    uint64_t number = 0;
    if (!digits || digits > MAX_DIGITS) parser->failed = true;
    else while (digits--) number = 10 * number + (uint64_t)(*parser->at++ - '0');
    return number;
}

/* The four digits of an escape. */
static uint32_t parse_code(Parser *parser) {
    char digits[5] = "";
    for (int at = 0; at < 4; at++) {
        if (isxdigit((unsigned char)*parser->at)) digits[at] = *parser->at++;
        else parser->failed = true;
    }
    return (uint32_t)strtoul(digits, NULL, 16);
}

/* Writes what follows a backslash as UTF-8, which is never longer, and returns the end of that. */
static char *parse_escape(Parser *parser, char *to) {
    static const char letters[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
    const char *letter = memchr(letters, *parser->at, sizeof letters - 1);
    if (!letter && *parser->at != 'u') parser->failed = true;
    if (parser->failed) return to;
    parser->at++;
    uint32_t code = letter ? (uint32_t)meanings[letter - letters] : parse_code(parser);
    if (code >> 10 == 0xD800 >> 10 && starts_with(parser->at, "\\u")) {
        parser->at += 2;
        code = 0x10000 + ((code & 0x3FF) << 10 | (parse_code(parser) & 0x3FF));
    }
    if (parser->failed) return to;
    int more = (!code || code > 0x7F) + (code > 0x7FF) + (code > 0xFFFF); /* A zero takes two. */
    *to++ = (char)(more ? 0xFF80u >> more | code >> 6 * more : code);
    while (more--) *to++ = (char)(0x80 | (code >> 6 * more & 0x3F));
    return to;
}

/* A string, decoded where it lies. */
static const char *parse_text(Parser *parser) {
    if (!parse(parser, "\"")) return "";
    char *start = parser->at, *to = start;
    while (*parser->at != '"') {
        if ((unsigned char)*parser->at < ' ') parser->failed = true;
        if (parser->failed) return "";
        char next = *parser->at++;
        if (next == '\\') to = parse_escape(parser, to);
        else *to++ = next;
    }
    parser->at++;
    *to = 0;
    return start;
}

static const char *parse_key(Parser *parser) {
    const char *key = parse_text(parser);
    parse(parser, ":");
    return key;
}

/* Either the key or the record shows that uopc wrote a file, so damage to one hides no checksum. */
static void parse_metadata(Parser *parser) {
    if (parse_if(parser, "null")) return;
    FOR_EACH_ITEM(parser, "{", "}") {
        const char *key = parse_key(parser), *record = parse_text(parser);
        if (starts_with(key, "uopc") || starts_with(record, signature)) parser->from_uopc = true;
    }
}

static int compare_names(const void *name, const void *entry) {
    return strcmp(name, ((const Name *)entry)->name);
}

static const Name *find_name(const char *name) {
    return bsearch(name, names, NAMES, sizeof *names, compare_names);
}

static int compare_starts(const void *start, const void *entry) {
    return strncmp(start, ((const Name *)entry)->name, strlen(start));
}

/* An optimizer's tensor is `PART.KIND.NAME`, and a single optimizer may be any part. It must keep
 * no more than the exported one: kernels without momentum would drop a file's velocities. */
static const Name *find_state(Parser *parser, const char *name) {
    const char *kind = strchr(name, '.'), *rest = kind ? strchr(kind + 1, '.') : NULL;
    if (!rest || !OPTIMIZERS || starts_with(name, other)) return NULL;
    char *key = malloc(sizeof optimizer + strlen(name));
    if (!key) return NULL;
    strcat(strcpy(key, OPTIMIZERS == 1 ? optimizer : ""), OPTIMIZERS == 1 ? kind : name);
    const Name *found = find_name(key);
    key[strlen(key) - strlen(rest + 1)] = 0;
    if (!found && bsearch(key, names, NAMES, sizeof *names, compare_starts)) parser->failed = true;
    free(key);
    return found;
}

/* Which of `stored` a tensor of the file is, or -1. One that the model lacks is another model's. */
static int place_of(Parser *parser, const char *name) {
    bool is_model = parser->is_checkpoint ? starts_with(name, "model.")
        : !starts_with(name, optimizer) && !starts_with(name, other) && strcmp(name, random_state);
    const Name *found = find_name(parser->is_checkpoint && is_model ? strchr(name, '.') + 1 : name);
    if (!found && is_model) parser->failed = true;
    else if (!found) found = find_state(parser, name);
    return found ? found->stored : -1;
}

static void parse_tensor(Parser *parser, const char *name) {
    const char *dtype = "";
    char shape[MAX_AXES * sizeof "18446744073709551615,"] = "?";
    uint64_t start = 1, end = 0;
    FOR_EACH_ITEM(parser, "{", "}") {
        const char *key = parse_key(parser);
        if (!strcmp(key, "dtype")) {
            dtype = parse_text(parser);
        } else if (!strcmp(key, "shape")) {
            int axes = 0;
            size_t length = shape[0] = 0;
            FOR_EACH_ITEM(parser, "[", "]") {
                unsigned long long size = parse_number(parser);
                if (++axes > MAX_AXES) parser->failed = true;
                else length += snprintf(shape + length, sizeof shape - length, "%llu,", size);
            }
        } else if (!strcmp(key, "data_offsets") && parse(parser, "[")) {
            start = parse_number(parser);
            parse(parser, ",");
            end = parse_number(parser);
            parse(parser, "]");
        } else {
            parser->failed = true;
        }
    }
    if (end < start) parser->failed = true;
    parser->total += end - start;
    if (end > parser->end) parser->end = end;

    int place = place_of(parser, name);
    if (place < 0) return;
    const Stored *tensor = &stored[place];
    bool fits = !strcmp(dtype, tensor->dtype) && !strcmp(shape, tensor->shape);
    if (!fits || end - start != tensor->nbytes || parser->spans[place].tensor) parser->failed = true;
    parser->spans[place] = (Span){tensor, start};
}

static bool parse_header(Parser *parser, size_t length) {
    const char *end = parser->at + length;
    FOR_EACH_ITEM(parser, "{", "}") {
        const char *key = parse_key(parser);
        if (strcmp(key, "__metadata__")) parse_tensor(parser, key);
        else parse_metadata(parser);
    }
    return parse(parser, "") && parser->at == end && parser->total == parser->end;
}

/* A file, or else bytes in memory. It is read once, from its start to its end. */
typedef struct { FILE *file; const char *bytes; size_t size; } Source;

static bool take(Source *source, char *into, size_t nbytes) {
    if (source->file) return fread(into, 1, nbytes, source->file) == nbytes;
    if (nbytes > source->size) return false;
    memcpy(into, source->bytes, nbytes);
    source->bytes += nbytes;
    source->size -= nbytes;
    return true;
}

/* Reads tensors that the function has no use for, since the checksum covers them too. */
static bool pass_over(Source *source, uint64_t nbytes, Checksum *sum) {
    char ignored[4096];
    for (size_t piece; nbytes; nbytes -= piece) {
        piece = nbytes < sizeof ignored ? (size_t)nbytes : sizeof ignored;
        if (!take(source, ignored, piece)) return false;
        add_to_checksum(sum, ignored, piece);
    }
    return true;
}

static int compare_spans(const void *a, const void *b) {
    uint64_t first = ((const Span *)a)->start, second = ((const Span *)b)->start;
    return (first > second) - (first < second);
}

static bool take_elements(Source *source, Parser *parser, char *weights, Checksum *sum) {
    for (int at = 0; at < STORED; at++) {
        if (parser->spans[at].tensor) continue;
        if (stored[at].need != OPTIONAL) return false;
        memcpy(weights + stored[at].offset, stored[at].preset, stored[at].nbytes);
    }
    qsort(parser->spans, STORED, sizeof(Span), compare_spans);
    uint64_t done = 0;
    for (const Span *span = parser->spans; span < parser->spans + STORED; span++) {
        if (!span->tensor || !span->tensor->nbytes) continue;
        char *into = weights + span->tensor->offset;
        size_t nbytes = span->tensor->nbytes;
        if (span->start < done || !pass_over(source, span->start - done, sum)) return false;
        if (!take(source, into, nbytes)) return false;
        add_to_checksum(sum, into, nbytes);
        done = span->start + nbytes;
        if (span->tensor->need == UNCHANGED && memcmp(into, span->tensor->preset, nbytes))
            return false;
        if (!strcmp(span->tensor->dtype, "BOOL")) /* Kernels rely on 0 or 1. */
            for (size_t at = 0; at < nbytes; at++) into[at] = into[at] != 0;
    }
    char surplus;
    return pass_over(source, parser->end - done, sum) && !take(source, &surplus, 1);
}

static bool take_file(Source *source, char *header, size_t length, Span *spans, char *weights) {
    if (!take(source, header, length)) return false;
    Parser parser = {header, false, false, false, 0, 0, spans};
    char claimed[DIGITS], found[DIGITS + 1];
    Checksum sum;
    start_checksum(&sum);
    size_t from = starts_with(header, old_opening) ? (size_t)OLD_CHECKED_FROM : CHECKED_FROM;
    bool checked = length >= from && (from != CHECKED_FROM || starts_with(header, opening));
    if (checked) {
        memcpy(claimed, header + from - DIGITS, DIGITS);
        add_to_checksum(&sum, header + from, length - from);
        parser.is_checkpoint = starts_with(header + from, "\\\",\\\"checkpoint\\\"");
    }
    if (!parse_header(&parser, length) || !take_elements(source, &parser, weights, &sum))
        return false;
    spell_checksum(&sum, found);
    return checked ? !memcmp(claimed, found, DIGITS) : !parser.from_uopc;
}

static int take_weights(Source *source, char *weights) {
    uint64_t length;
    int code = ${NAME}_WRONG_WEIGHTS;
    if (take(source, (char *)&length, LENGTH_BYTES) && length <= max_header_bytes) {
        char *header = calloc(1, (size_t)length + 1);
        Span *spans = calloc(STORED + 1, sizeof *spans);
        if (!header || !spans) code = ${NAME}_NO_MEMORY;
        else if (take_file(source, header, (size_t)length, spans, weights)) code = ${NAME}_OK;
        free(header);
        free(spans);
    }
    return source->file && ferror(source->file) ? ${NAME}_FILE_ERROR : code;
}

