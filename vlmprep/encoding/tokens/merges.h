/* Byte-pair merging, and the places in a word that no merge can cross. */

typedef struct { uint32_t rank, id; } Merged; /* The rank is 0 where there is no merge. */
typedef struct { uint32_t left, right; Merged merged; } Merge;

/* Most words are one token. Merging does not reach every token, so that is tried once for each. */
enum { UNTRIED, REACHED, UNREACHED };
typedef struct { uint32_t offset, size, id, state; } Entry; /* An empty slot has size 0. */

/* A token of the word that is being merged, at the index of its first byte. */
typedef struct {
    int32_t id, previous, next;
    uint32_t rank; /* That of its merge with the next one, less one; or NO_RANK. */
    int32_t merged_id;
} Symbol;

#define NO_RANK UINT32_MAX
#define SCRAMBLE 0x9E3779B97F4A7C15ull
#define HASHES_IN_A_SLOT 4
#define JOIN_BITS 21
#define LONGEST_SCANNED 32 /* In a longer word, a heap finds the next merge sooner than a scan does. */
#define LONGEST_PREFETCHED 5 /* Most merges in a new word make a token of no more bytes. */

typedef struct {
    Merge *merges;
    Entry *entries;
    size_t count, merge_mask, entry_mask; /* The tokens, and the size of each table less one. */
    /* Most lookups find nothing. A set of the tokens' hashes says so, and fits the processor's cache. */
    uint8_t *hashes;
    size_t hash_mask;
    uint8_t *spellings;
    size_t longest;     /* The bytes of the longest token. */
    int of_characters;  /* Merging starts from characters, as in SentencePiece, and not from bytes. */
    int ignores_merges; /* A word that is in the vocabulary is one token, whatever merging would give. */
    /* A fallback's spelling does not show its byte. If one merges, words stay whole, and merges are filed by pair. */
    int merges_fallbacks;
    int32_t byte_ids[256];       /* Each byte's token, which may be a fallback such as <0xE4>; or -1. */
    Merged byte_pairs[256][256]; /* The merges of those, which half of all lookups are for. */
    uint8_t joins[256][256], joined_characters[1 << JOIN_BITS >> 3];
    int32_t room; /* The bytes of the longest word that fits the next two. */
    Symbol *symbols;
    uint64_t *heap; /* Up to three candidates a byte, each a rank above a position. */
} Model;

static inline int has_bit(const uint8_t *bits, size_t at) { return bits[at / 8] >> at % 8 & 1; }

static inline void set_bit(uint8_t *bits, size_t at) { bits[at / 8] |= 1 << at % 8; }

/* The hash of a token's bytes, after which eight must be readable.
 *
 * A merge is filed under the token that it makes, and not under its pair, so that its slot is known before merging.
 */
static inline size_t hash_of(Cursor token, size_t size) {
    uint64_t key = size;
    for (; size > 8; token += 8, size -= 8) key = (key ^ key >> 29 ^ eight_bytes(token)) * SCRAMBLE;
    return ((key ^ key >> 29 ^ first_bytes(token, size) * SCRAMBLE) * SCRAMBLE) >> 32;
}

static inline size_t pair_hash(uint32_t left, uint32_t right) {
    return ((uint64_t)left << 24 | right) * SCRAMBLE >> 32;
}

static inline int may_be_token(const Model *model, size_t hash) {
    return has_bit(model->hashes, hash & model->hash_mask);
}

/* The slot that holds the pair, or else the empty one where it would go. */
static inline Merge *merge_slot(const Model *model, size_t hash, uint32_t left, uint32_t right) {
    for (size_t at = hash;; at++) {
        Merge *merge = &model->merges[at & model->merge_mask];
        if (!merge->merged.rank || (merge->left == left && merge->right == right)) return merge;
    }
}

/* The merge of two tokens, which together are these bytes. */
static inline Merged find_merge(const Model *model, Cursor both, size_t size, uint32_t left, uint32_t right) {
    if (model->merges_fallbacks) return merge_slot(model, pair_hash(left, right), left, right)->merged;
    size_t hash = hash_of(both, size);
    return may_be_token(model, hash) ? merge_slot(model, hash, left, right)->merged : (Merged){0, 0};
}

static inline Entry *entry_slot(const Model *model, size_t hash, Cursor token, size_t size) {
    for (size_t at = hash;; at++) {
        Entry *entry = &model->entries[at & model->entry_mask];
        if (!entry->size || (entry->size == size && !memcmp(model->spellings + entry->offset, token, size)))
            return entry;
    }
}

/* The vocabulary's entry for these bytes, or NULL. */
static inline Entry *find_entry(const Model *model, Cursor token, size_t size) {
    if (size > model->longest) return NULL;
    size_t hash = hash_of(token, size);
    Entry *entry = may_be_token(model, hash) ? entry_slot(model, hash, token, size) : NULL;
    return entry && entry->size ? entry : NULL;
}

/* Start to fetch the slots that encoding a word is likely to read, which merging would else wait for one by one. */
static inline void prefetch_slots(const Model *model, Cursor word, Cursor end) {
    __builtin_prefetch(&model->entries[hash_of(word, end - word) & model->entry_mask]);
    for (Cursor p = word; p + 3 <= end; p++)
        for (size_t size = 3; size <= LONGEST_PREFETCHED; size++) {
            size_t hash = hash_of(p, size), wanted = -(size_t)may_be_token(model, hash); /* A branch would be slower. */
            __builtin_prefetch(&model->merges[hash & model->merge_mask & wanted]);
        }
}

/* ---- Joins ----
 *
 * A join is the place where the two tokens of a merge meet. Between two characters that meet at no join, a word falls
 * into parts that can be merged apart. That makes words of SentencePiece's uncut text, and short parts of Chinese.
 *
 * Each side of a join is a byte (ASCII, or part of a character) or a whole longer character. For each pair of bytes,
 * `joins` has a bit for each of those four kinds. The characters are kept as a set of hashes, whose errors only lose
 * a cut.
 */

enum { WHOLE_LEFT = 1, WHOLE_RIGHT = 2, JOIN_KINDS = 4 };

static inline uint32_t join_hash(Cursor p, int kind) {
    uint64_t left = kind & WHOLE_LEFT ? code_point(char_before(p)) : p[-1];
    uint64_t right = kind & WHOLE_RIGHT ? code_point(p) : p[0];
    return (uint32_t)((((left << 21 | right) * JOIN_KINDS + kind) * SCRAMBLE) >> (64 - JOIN_BITS));
}

/* Record the join of the tokens [start, p) and [p, end). */
static void add_join(Model *model, Cursor start, Cursor p, Cursor end) {
    if (is_continuation(p)) return; /* No word is cut inside a character. */
    Cursor last = p - 1;
    while (last > start && is_continuation(last)) last--;
    int kind = (*last >= 0xC0 && last + char_size(last) == p ? WHOLE_LEFT : 0) |
               (*p >= 0xC0 && char_size(p) <= end - p ? WHOLE_RIGHT : 0);
    model->joins[p[-1]][p[0]] |= 1 << kind;
    if (kind) set_bit(model->joined_characters, join_hash(p, kind));
}

static inline int may_join(const Model *model, Cursor p) {
    int kinds = model->joins[p[-1]][p[0]];
    if (kinds & 1) return 1;
    for (int kind = 1; kinds >> kind; kind++)
        if (kinds >> kind & 1 && has_bit(model->joined_characters, join_hash(p, kind))) return 1;
    return 0;
}

/* The end of the part of a word that starts at `p`. */
static inline Cursor next_part(const Model *model, Cursor p, Cursor end) {
    do p += char_size(p);
    while (p < end && may_join(model, p));
    return p;
}

/* ---- Merging ---- */

static void free_room(Model *model) {
    PyMem_Free(model->symbols);
    PyMem_Free(model->heap);
    model->symbols = NULL;
    model->heap = NULL;
    model->room = 0;
}

static int make_room(Model *model, int32_t size) {
    if (size <= model->room) return 1;
    free_room(model);
    model->symbols = PyMem_Malloc(size * sizeof(Symbol));
    model->heap = PyMem_Malloc(3 * sizeof(uint64_t) * size);
    model->room = model->symbols && model->heap ? size : 0;
    return model->room ? 1 : (PyErr_NoMemory(), 0);
}

/* Link the tokens that merging starts from. False for a byte with no token, or a typed ▁, which means a space. */
static inline int start_symbols(Model *model, Cursor word, int32_t size) {
    for (int32_t at = 0, previous = -1, next; at < size; previous = at, at = next) {
        int32_t id = model->byte_ids[word[at]];
        next = at + 1;
        if (model->of_characters && word[at] >= 0xC0) {
            if (code_point(word + at) == 0x2581) return 0;
            Entry *entry = find_entry(model, word + at, char_size(word + at));
            if (entry) id = entry->id, next = at + entry->size;
        }
        if (id < 0) return 0;
        model->symbols[at] = (Symbol){id, previous, next, NO_RANK, 0};
        for (int32_t inside = at + 1; inside < next; inside++) model->symbols[inside].rank = NO_RANK;
    }
    return 1;
}

/* Look up the merge of the symbol at `position` with the next. `queued` counts the heap's candidates. */
static inline void pair_up(Model *model, size_t *queued, Cursor word, int32_t position, int32_t size) {
    Symbol *left = &model->symbols[position];
    left->rank = NO_RANK;
    if (left->next == size) return;
    const Symbol *right = &model->symbols[left->next];
    Cursor both = word + position;
    size_t bytes = right->next - position;
    Merged merged = bytes == 2 ? model->byte_pairs[both[0]][both[1]]
                               : find_merge(model, both, bytes, left->id, right->id);
    left->rank = merged.rank - 1; /* That is NO_RANK where there is no merge. */
    left->merged_id = merged.id;
    if (size <= LONGEST_SCANNED || !merged.rank) return;
    uint64_t candidate = (uint64_t)left->rank << 32 | position, *heap = model->heap;
    size_t at = (*queued)++;
    for (; at && heap[(at - 1) / 2] > candidate; at = (at - 1) / 2) heap[at] = heap[(at - 1) / 2];
    heap[at] = candidate;
}

static inline uint64_t take_best(uint64_t *heap, size_t *count) {
    uint64_t best = heap[0], last = heap[--*count];
    size_t at = 0;
    for (size_t child = 1; child < *count; at = child, child = 2 * at + 1) {
        child += child + 1 < *count && heap[child + 1] < heap[child];
        if (heap[child] >= last) break;
        heap[at] = heap[child];
    }
    heap[at] = last;
    return best;
}

/* The position of the first pair of the lowest rank, or -1 if none can merge. */
static inline int32_t next_merge(Model *model, size_t *queued, int32_t size) {
    if (size <= LONGEST_SCANNED) {
        uint64_t best = UINT64_MAX;
        for (int32_t at = 0; at < size; at++) {
            uint64_t candidate = (uint64_t)model->symbols[at].rank << 32 | at;
            best = candidate < best ? candidate : best;
        }
        return best >> 32 == NO_RANK ? -1 : (int32_t)(best & INT32_MAX);
    }
    while (*queued) { /* A candidate is out of date once one of its pair has merged with something else. */
        uint64_t best = take_best(model->heap, queued);
        if (model->symbols[best & INT32_MAX].rank == best >> 32) return (int32_t)(best & INT32_MAX);
    }
    return -1;
}

/* Leave the word's tokens linked in `symbols`, from index 0. False on an exception, and as for `start_symbols`. */
static int merge_word(Model *model, Cursor word, int32_t size) {
    if (!make_room(model, size) || !start_symbols(model, word, size)) return 0;
    Symbol *symbols = model->symbols;
    size_t queued = 0;
    for (int32_t at = 0; at < size; at = symbols[at].next) pair_up(model, &queued, word, at, size);
    for (int32_t at; (at = next_merge(model, &queued, size)) >= 0;) {
        Symbol *left = &symbols[at], *right = &symbols[left->next];
        left->id = left->merged_id;
        left->next = right->next;
        right->rank = NO_RANK;
        if (left->next < size) symbols[left->next].previous = at;
        if (left->previous >= 0) pair_up(model, &queued, word, left->previous, size);
        pair_up(model, &queued, word, at, size);
    }
    return 1;
}
