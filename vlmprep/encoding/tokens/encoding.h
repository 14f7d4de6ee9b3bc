/* Encoding one text: into added tokens and words, those into parts, and those into tokens.
 *
 * These functions give 0 on an exception, and for a text that is left to the reference.
 */

#define CODE_POINTS 0x110000
#define BLOCK 256
#define CACHE_BITS 15
#define LONGEST_CACHED 23
#define MOST_CACHED_TOKENS 10

/* The tokens of a recent word or part, in one line of the processor's cache. A newer one takes its place. */
typedef struct {
    uint64_t key[3];                     /* The bytes, and in the last of them the size and whether it is a word. */
    uint32_t tokens[MOST_CACHED_TOKENS]; /* Each is an id above its size in bytes. */
} Cached;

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
    void *cache_memory;
    Cached *cache; /* The first multiple of 64 in `cache_memory`. */
} Tokenizer;

/* One text and its tokens. */
typedef struct {
    uint8_t *copy;    /* A spare byte for a prepended space, the text, and PADDING. */
    size_t room;      /* The bytes of the longest text that fits `copy`, `ids` and `starts`. */
    Cursor text, end;
    Cursor walker;    /* With `walked`, the last character position that was turned into a byte position. */
    Py_ssize_t walked, length;
    Cursor *escapes, *escapes_end;
    int32_t *ids, *starts, count;
} Job;

static inline void emit(Job *job, int32_t id, Cursor start) {
    job->ids[job->count] = id;
    job->starts[job->count++] = (int32_t)(start - job->text);
}

static int encode_uncached(Tokenizer *self, Job *job, Cursor p, int32_t size, int is_word);

/* The bytes at `p`, with zeros in place of all but the first `size`. */
static inline uint64_t first_bytes(Cursor p, int32_t size) {
    static const uint8_t masks[48] = {[0 ... 23] = 0xFF};
    return eight_bytes(p) & eight_bytes(masks + 24 - size);
}

/* Encode a word, or a part of one. They are cached apart, as only a word may ignore the merges. */
static inline int encode_cached(Tokenizer *self, Job *job, Cursor p, int32_t size, int is_word) {
    if (size > LONGEST_CACHED) return encode_uncached(self, job, p, size, is_word);
    uint64_t a = first_bytes(p, size), b = first_bytes(p + 8, size - 8);
    uint64_t c = first_bytes(p + 16, size - 16) | (uint64_t)(2 * size + is_word) << 56;
    uint64_t mixed = (a * SCRAMBLE ^ b) + (c ^ c >> 32);
    Cached *cached = &self->cache[((mixed ^ mixed >> 29) * SCRAMBLE) >> (64 - CACHE_BITS)];
    if (cached->key[0] == a && cached->key[1] == b && cached->key[2] == c) {
        const uint32_t *token = cached->tokens;
        for (Cursor end = p + size; p < end; p += *token++ & 0xFF) emit(job, *token >> 8, p);
        return 1;
    }
    int32_t first = job->count;
    if (!encode_uncached(self, job, p, size, is_word)) return 0;
    if (job->count - first > MOST_CACHED_TOKENS) return 1;
    cached->key[0] = a, cached->key[1] = b, cached->key[2] = c;
    int32_t end = (int32_t)(p - job->text) + size;
    for (int32_t at = job->count - 1; at >= first; end = job->starts[at--])
        cached->tokens[at - first] = (uint32_t)job->ids[at] << 8 | (end - job->starts[at]);
    return 1;
}

static int encode_uncached(Tokenizer *self, Job *job, Cursor p, int32_t size, int is_word) {
    Model *model = &self->model;
    Entry *entry = size <= model->longest ? find_entry(model, p, size) : NULL;
    if (entry && !entry->size) entry = NULL;
    if (entry && (entry->state == REACHED || (is_word && model->ignores_merges))) return emit(job, entry->id, p), 1;
    Cursor end = p + size, next = is_word ? next_part(model, p, end) : end;
    if (next < end) {
        for (; next < end; p = next, next = next_part(model, p, end))
            if (!encode_cached(self, job, p, (int32_t)(next - p), 0)) return 0;
        return encode_cached(self, job, p, (int32_t)(end - p), 0);
    }
    if (!merge_word(model, p, size)) return 0;
    if (entry) entry->state = model->symbols[0].next == size ? REACHED : UNREACHED;
    for (int32_t at = 0; at < size; at = model->symbols[at].next) emit(job, model->symbols[at].id, p + at);
    return 1;
}

static int encode_words(Tokenizer *self, Job *job, Cursor p, Cursor end) {
    for (Cursor next; p < end; p = next) {
        next = next_word(self->cutting, self->classes, p, end);
        if (!encode_cached(self, job, p, (int32_t)(next - p), 1)) return 0;
    }
    return 1;
}

/* Encode text that holds no added token. */
static int encode_plain(Tokenizer *self, Job *job, Cursor p, Cursor end) {
    int scheme = self->prepending;
    if (p == end) return 1;
    if (scheme == PREPEND_NEVER || (scheme == PREPEND_FIRST && p > job->text) ||
        (scheme != PREPEND_EVEN_TO_SPACE && *p == ' '))
        return encode_words(self, job, p, end);
    uint8_t *before = job->copy + (p - job->text), replaced = *before;
    int32_t first = job->count;
    *before = ' ';
    int is_done = encode_words(self, job, before, end);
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
    while (trie->count && p < end) {
        const Node *token = trie->roots[*p] ? trie_match(trie, p, added_limit(job, p, end), &after) : NULL;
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
