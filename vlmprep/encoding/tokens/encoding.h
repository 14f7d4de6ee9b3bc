/* Encoding one text: into added tokens and words, those into parts, and those into tokens.
 *
 * These functions give 0 on an exception, and for a text that is left to the reference.
 */

#define CODE_POINTS 0x110000
#define BLOCK 256
#define CACHE_BITS 16
#define LONGEST_CACHED 23
#define MOST_CACHED_TOKENS 10
#define CUT_AHEAD 32 /* So many words are cut before the first is looked up, and meanwhile their slots are fetched. */

/* The tokens of a recent word or part, in one line of the processor's cache. A newer one takes its place. */
typedef struct {
    uint64_t key[3];                     /* The bytes, and in the last of them the size and whether it is a word. */
    uint32_t tokens[MOST_CACHED_TOKENS]; /* Each is an id above its size in bytes. */
} Cached;

/* A word or a part, and where the cache would have it. */
typedef struct {
    Cursor p, end;
    uint64_t key[3];
    Cached *slot; /* NULL if it is too long. */
} Lookup;

/* Where SentencePiece puts a space before the text between added tokens. Only the last adds one to a space. */
enum { PREPEND_NEVER, PREPEND_FIRST, PREPEND_ALWAYS, PREPEND_EVEN_TO_SPACE };

typedef struct {
    PyObject_HEAD
    Model model;
    Trie added[2]; /* The library looks for the tokens that are not normalized first. */
    int cutting, prepending;
    int strips; /* Some added token takes in the white space beside it. */
    PyObject *classify;
    uint8_t *classes, classified[CODE_POINTS / BLOCK];
    Cached *cache;
} Tokenizer;

/* One of the strings that a text was joined from. */
typedef struct {
    Cursor start, end;
    Py_ssize_t length; /* In characters. */
    Cursor walker;     /* With `walked`, the last character position that was turned into a byte position. */
    Py_ssize_t walked;
} String;

/* One text and its tokens. */
typedef struct {
    uint8_t *copy;    /* A spare byte for a prepended space, the text, and PADDING. */
    size_t room;      /* The bytes of the longest text that fits `copy`, `ids` and `starts`. */
    Cursor text, end;
    String *strings;
    Py_ssize_t string_count, string_room;
    Cursor *escapes, *escapes_end;
    int32_t *ids, *starts, count;
} Job;

static inline void emit(Job *job, int32_t id, Cursor start) {
    job->ids[job->count] = id;
    job->starts[job->count++] = (int32_t)(start - job->text);
}

/* Words and parts are cached apart, as only a word may ignore the merges. */
static inline void start_lookup(Tokenizer *self, Lookup *lookup, Cursor p, Cursor end, int is_word) {
    ptrdiff_t size = end - p;
    lookup->p = p, lookup->end = end, lookup->slot = NULL;
    if (size > LONGEST_CACHED) return;
    uint64_t a = lookup->key[0] = first_bytes(p, size), b = lookup->key[1] = first_bytes(p + 8, size - 8);
    uint64_t c = lookup->key[2] = first_bytes(p + 16, size - 16) | (uint64_t)(2 * size + is_word) << 56;
    uint64_t mixed = (a * SCRAMBLE ^ b) + c;
    lookup->slot = &self->cache[((mixed ^ mixed >> 29) * SCRAMBLE) >> (64 - CACHE_BITS)];
    __builtin_prefetch(lookup->slot);
}

static inline int is_cached(const Lookup *lookup) {
    const uint64_t *held = lookup->slot->key, *key = lookup->key;
    return !((held[0] ^ key[0]) | (held[1] ^ key[1]) | (held[2] ^ key[2]));
}

static inline int emit_cached(Job *job, const Lookup *lookup) {
    if (!lookup->slot || !is_cached(lookup)) return 0;
    const uint32_t *token = lookup->slot->tokens;
    for (Cursor p = lookup->p; p < lookup->end; p += *token++ & 0xFF) emit(job, *token >> 8, p);
    return 1;
}

/* Put the job's tokens from `first` on in the cache, if they fit. */
static inline void remember(const Job *job, const Lookup *lookup, int32_t first) {
    if (!lookup->slot || job->count - first > MOST_CACHED_TOKENS) return;
    memcpy(lookup->slot->key, lookup->key, sizeof lookup->key);
    int32_t end = (int32_t)(lookup->end - job->text);
    for (int32_t at = job->count - 1; at >= first; end = job->starts[at--])
        lookup->slot->tokens[at - first] = (uint32_t)job->ids[at] << 8 | (end - job->starts[at]);
}

static int encode_cut(Tokenizer *self, Job *job, Cursor p, Cursor end, int into_words);

static int encode_uncached(Tokenizer *self, Job *job, Cursor p, Cursor end, int is_word) {
    Model *model = &self->model;
    int32_t size = (int32_t)(end - p);
    Entry *entry = find_entry(model, p, size);
    if (entry && (entry->state == REACHED || (is_word && model->ignores_merges))) return emit(job, entry->id, p), 1;
    if (is_word && next_part(model, p, end) < end) return encode_cut(self, job, p, end, 0);
    if (!merge_word(model, p, size)) return 0;
    if (entry) entry->state = model->symbols[0].next == size ? REACHED : UNREACHED;
    for (int32_t at = 0; at < size; at = model->symbols[at].next) emit(job, model->symbols[at].id, p + at);
    return 1;
}

/* Cut a text into words, or a word into parts, and encode each. */
static int encode_cut(Tokenizer *self, Job *job, Cursor p, Cursor end, int into_words) {
    Lookup lookups[CUT_AHEAD];
    while (p < end) {
        Lookup *last = lookups;
        for (Cursor next; p < end && last < lookups + CUT_AHEAD; p = next) {
            next = into_words ? next_word(self->cutting, self->classes, p, end) : next_part(&self->model, p, end);
            start_lookup(self, last++, p, next, into_words);
        }
        for (Lookup *lookup = lookups; lookup < last; lookup++)
            if (lookup->slot && !is_cached(lookup)) prefetch_slots(&self->model, lookup->p, lookup->end);
        for (Lookup *lookup = lookups; lookup < last; lookup++) {
            int32_t first = job->count;
            if (emit_cached(job, lookup)) continue;
            if (!encode_uncached(self, job, lookup->p, lookup->end, into_words)) return 0;
            remember(job, lookup, first);
        }
    }
    return 1;
}

/* Encode text that holds no added token. */
static int encode_plain(Tokenizer *self, Job *job, Cursor p, Cursor end) {
    int scheme = self->prepending;
    if (p == end) return 1;
    if (scheme == PREPEND_NEVER || (scheme == PREPEND_FIRST && p > job->text) ||
        (scheme != PREPEND_EVEN_TO_SPACE && *p == ' '))
        return encode_cut(self, job, p, end, 1);
    uint8_t *before = job->copy + (p - job->text), replaced = *before;
    int32_t first = job->count;
    *before = ' ';
    int is_done = encode_cut(self, job, before, end, 1);
    *before = replaced;
    if (is_done) job->starts[first]++; /* To the library, the space is a part of the first character. */
    return is_done;
}

/* An added token that starts at `p` must end by the next escape. */
static Cursor added_limit(const Job *job, Cursor p, Cursor end) {
    Cursor *low = job->escapes, *high = job->escapes_end;
    while (low < high) {
        Cursor *middle = low + (high - low) / 2;
        if (*middle <= p) low = middle + 1;
        else high = middle;
    }
    return low < job->escapes_end && *low < end ? *low : end;
}

static int encode_added(Tokenizer *self, Job *job, Cursor p, Cursor end, int pass) {
    if (pass == 2) return encode_plain(self, job, p, end);
    const Trie *trie = &self->added[pass];
    Cursor plain = p, after = p;
    while (trie->count && (p = next_root(trie, p, end)) < end) {
        const Node *token = trie_match(trie, p, added_limit(job, p, end), &after);
        if (!token) {
            p++;
            continue;
        }
        while (token->strips_left && p > plain && self->classes[code_point(char_before(p))] & SPACE) p = char_before(p);
        if (token->strips_right) after = skip(self->classes, after, end, SPACE, 1);
        if (!encode_added(self, job, plain, p, pass + 1)) return 0;
        emit(job, token->id, p);
        plain = p = after;
    }
    return encode_added(self, job, plain, end, pass + 1);
}

static int32_t tokens_starting_before(const Job *job, Cursor p) {
    int32_t low = 0, high = job->count;
    while (low < high) {
        int32_t middle = low + (high - low) / 2;
        if (job->starts[middle] < p - job->text) low = middle + 1;
        else high = middle;
    }
    return low;
}

static inline Cursor token_start(const Job *job, int32_t token) {
    return token < job->count ? job->text + job->starts[token] : job->end;
}

/* The first of the tokens that hold the character at `p`. */
static int32_t token_at(const Job *job, Cursor p) {
    int32_t token = tokens_starting_before(job, p);
    return token_start(job, token) == p ? token : token - 1;
}

/* Tell whether merging made an added token across an escape, as it can where that token is in the vocabulary too. */
static int is_forged(const Tokenizer *self, const Job *job) {
    for (Cursor *escape = job->escapes; escape < job->escapes_end; escape++) {
        int32_t token = token_at(job, *escape);
        Cursor start = token_start(job, token), after;
        for (int pass = 0; pass < 2 && start < *escape; pass++) {
            const Node *added = trie_match(&self->added[pass], start, token_start(job, token + 1), &after);
            if (added && added->id == job->ids[token]) return 1;
        }
    }
    return 0;
}

static int encode_text(Tokenizer *self, Job *job) {
    /* An escape would stop a token from taking in the white space past it. */
    if (self->strips && job->escapes < job->escapes_end) return 0;
    return encode_added(self, job, job->text, job->end, 0) && !is_forged(self, job);
}
