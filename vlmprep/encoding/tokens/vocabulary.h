/* Filling a `Model` from the JSON that `tokenizers` writes for its vocabulary and its merges.
 *
 * It is read here, as Python's objects for half a million merges would cost each worker a second. These functions
 * give 0 on an exception.
 */

#define MOST_IDS (1 << 24) /* The cache keeps an id in three bytes. */
#define HUGE_PAGE ((size_t)1 << 21)

typedef struct { Cursor p, end; } Json; /* What is left to read of a text that is known to be valid JSON. */

static size_t table_size(size_t items) {
    size_t size = 16;
    while (size < 2 * items) size *= 2;
    return size;
}

/* Return zeroed memory for `free`, or NULL. The size is a power of two.
 *
 * A table is read at random, and with small pages most reads would wait for the page tables as well.
 */
static void *new_table(size_t size) {
    void *table = aligned_alloc(Py_MIN(size, HUGE_PAGE), size);
    if (!table) return NULL;
#ifdef MADV_HUGEPAGE
    if (size >= HUGE_PAGE) madvise(table, size, MADV_HUGEPAGE);
#endif
    return memset(table, 0, size);
}

/* Move into the next string, or give 0 if there is none. */
static inline int next_string(Json *json) {
    while (json->p < json->end)
        if (*json->p++ == '"') return 1;
    return 0;
}

static size_t count_strings(Json json) {
    size_t quotes = 0;
    for (Cursor p = json.p; p < json.end; p += *p == '\\' ? 2 : 1) quotes += *p == '"';
    return quotes / 2;
}

/* Read the rest of an escape. `tokenizers` writes \u only for control characters, so that each is one byte. */
static uint32_t read_escape(Json *json) {
    static const char letters[] = "bfnrt", meanings[] = "\b\f\n\r\t";
    uint8_t letter = *json->p++;
    if (letter != 'u') return strchr(letters, letter) ? meanings[strchr(letters, letter) - letters] : letter;
    char digits[5] = {0};
    memcpy(digits, json->p, 4);
    json->p += 4;
    return (uint32_t)strtoul(digits, NULL, 16);
}

/* The byte that a byte-level vocabulary spells as this printable character, or -1. */
static inline int byte_spelled(uint32_t c) {
    if ((c > 32 && c < 127) || (c > 160 && c < 256 && c != 173)) return c;
    if (c >= 256 && c <= 288) return c - 256;
    if (c > 288 && c <= 322) return c - 162;
    return c == 323 ? 173 : -1;
}

/* Read the rest of a string, and write the text that it stands for. Gives the size, or 0 if no text can hold it. */
static size_t read_token(const Model *model, Json *json, uint8_t *out) {
    size_t size = 0;
    int is_text = 1;
    while (*json->p != '"') {
        Cursor at = json->p;
        json->p += char_size(at);
        uint32_t c = *at == '\\' ? read_escape(json) : code_point(at);
        if (!model->of_characters) {
            is_text &= byte_spelled(c) >= 0;
            out[size++] = (uint8_t)byte_spelled(c);
        } else if (c == 0x2581 || *at < 0x80) { /* SentencePiece spells every space as ▁. */
            is_text &= c != ' ';
            out[size++] = c == 0x2581 ? ' ' : (uint8_t)c;
        } else {
            while (at < json->p) out[size++] = *at++;
        }
    }
    json->p++;
    return is_text ? size : 0;
}

static int32_t id_of(const Model *model, Cursor token, size_t size) {
    const Entry *entry = find_entry(model, token, size);
    return entry ? (int32_t)entry->id : -1;
}

/* Read {"token":id,...}. */
static int load_vocabulary(Model *model, Json json, int has_fallback) {
    model->count = count_strings(json);
    model->entry_mask = table_size(model->count) - 1;
    model->entries = new_table((model->entry_mask + 1) * sizeof(Entry));
    model->hash_mask = (model->entry_mask + 1) * HASHES_IN_A_SLOT - 1;
    model->hashes = PyMem_Calloc((model->hash_mask + 1) / 8, 1);
    model->spellings = PyMem_Malloc(json.end - json.p + PADDING);
    if (!model->entries || !model->hashes || !model->spellings) return PyErr_NoMemory(), 0;
    for (uint32_t used = 0; next_string(&json);) {
        uint8_t *token = model->spellings + used;
        uint32_t size = (uint32_t)read_token(model, &json, token);
        unsigned long id = strtoul((const char *)json.p + 1, NULL, 10);
        if (id >= MOST_IDS) return PyErr_SetString(PyExc_OverflowError, "an id is too large"), 0;
        if (!size) continue;
        size_t hash = hash_of(token, size);
        set_bit(model->hashes, hash & model->hash_mask);
        *entry_slot(model, hash, token, size) = (Entry){used, size, (uint32_t)id, UNTRIED};
        model->longest = Py_MAX(model->longest, size);
        used += size;
    }
    for (int number = 0; number < 256; number++) {
        uint8_t byte = (uint8_t)number, alone[8] = {byte};
        char name[8] = {0};
        snprintf(name, sizeof name, "<0x%02X>", byte);
        model->byte_ids[byte] = id_of(model, alone, 1);
        if (model->byte_ids[byte] < 0 && has_fallback && byte != ' ') /* A space would fall back on the bytes of ▁. */
            model->byte_ids[byte] = id_of(model, (Cursor)name, 6);
    }
    return 1;
}

/* Tell whether any string is spelled as a fallback, such as "<0xE4>". */
static int holds_fallback(Json json) {
    for (Cursor p = json.p; json.end - p >= 8; p++)
        if (!memcmp(p, "\"<0x", 4) && p[7] == '"') return 1;
    return 0;
}

/* Read [["left","right"],...]. */
static int load_merges(Model *model, Json json) {
    model->merge_mask = table_size(count_strings(json) / 2) - 1;
    model->merges = new_table((model->merge_mask + 1) * sizeof(Merge));
    uint8_t *both = model->merges ? PyMem_Malloc(json.end - json.p + PADDING) : NULL;
    if (!both) return PyErr_NoMemory(), 0;
    model->merges_fallbacks = model->of_characters && holds_fallback(json);
    for (uint32_t rank = 1; next_string(&json); rank++) {
        size_t first = read_token(model, &json, both);
        size_t second = next_string(&json) ? read_token(model, &json, both + first) : 0;
        if (!first || !second) continue;
        int32_t left = id_of(model, both, first), right = id_of(model, both + first, second);
        int32_t id = id_of(model, both, first + second);
        if (left < 0 || right < 0 || id < 0) {
            PyErr_SetString(PyExc_ValueError, "a merge has no token");
            break;
        }
        size_t hash = model->merges_fallbacks ? pair_hash(left, right) : hash_of(both, first + second);
        *merge_slot(model, hash, left, right) = (Merge){left, right, {rank, id}};
        add_join(model, both, both + first, both + first + second);
    }
    if (model->merges_fallbacks) memset(model->joins, 1, sizeof model->joins);
    for (int left = 0; left < 256; left++)
        for (int right = 0; right < 256; right++) {
            uint8_t pair[8] = {left, right};
            model->byte_pairs[left][right] = find_merge(model, pair, 2, model->byte_ids[left], model->byte_ids[right]);
        }
    PyMem_Free(both);
    return !PyErr_Occurred();
}
