/* Byte-pair merging of one word. Nothing is remembered of the text: both tables come from the vocabulary. */

typedef struct { uint32_t left, right, rank, id; } Merge; /* An empty slot has rank 0. */

/* Most words are one token. Merging does not reach every token, so that is tried once for each. */
enum { UNTRIED, REACHED, UNREACHED };
typedef struct { uint32_t offset, size, id, state; } Entry; /* An empty slot has size 0. */

typedef struct { int32_t id, previous, next; } Symbol; /* One for each byte; the id is -1 once it is merged away. */

typedef struct {
    Merge *merges;
    Entry *entries;
    size_t merge_mask, entry_mask;
    uint8_t *spellings;
    int32_t byte_ids[256];
    int32_t room;    /* The bytes of the longest word that fits the next two. */
    Symbol *symbols;
    uint64_t *heap;  /* Up to three candidates a byte, each a rank above a position. */
} Model;

#define SCRAMBLE 0x9E3779B97F4A7C15ull

static inline Merge *find_merge(const Model *model, uint32_t left, uint32_t right) {
    size_t at = (((uint64_t)left << 32 | right) * SCRAMBLE) >> 36;
    for (;; at++) {
        Merge *merge = &model->merges[at & model->merge_mask];
        if (!merge->rank || (merge->left == left && merge->right == right)) return merge;
    }
}

static inline Entry *find_entry(const Model *model, const uint8_t *word, size_t size) {
    uint64_t hash = size;
    for (size_t i = 0; i < size; i++) hash = hash * 257 + word[i];
    for (size_t at = (hash * SCRAMBLE) >> 36;; at++) {
        Entry *entry = &model->entries[at & model->entry_mask];
        if (!entry->size || (entry->size == size && !memcmp(model->spellings + entry->offset, word, size)))
            return entry;
    }
}

/* Queue the pair that starts at `position`, if it can merge. */
static inline void offer(Model *model, size_t *count, int32_t position, int32_t size) {
    if (position < 0 || model->symbols[position].next >= size) return;
    Symbol *left = &model->symbols[position];
    uint64_t rank = find_merge(model, left->id, model->symbols[left->next].id)->rank;
    if (!rank) return;
    uint64_t candidate = rank << 32 | (uint32_t)position, *heap = model->heap;
    size_t at = (*count)++;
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

/* Leaves the word's tokens linked in `symbols`, from index 0. False if some byte has no token. */
static int merge_word(Model *model, const uint8_t *word, int32_t size) {
    Symbol *symbols = model->symbols;
    size_t count = 0;
    for (int32_t i = 0; i < size; i++) {
        symbols[i] = (Symbol){model->byte_ids[word[i]], i - 1, i + 1};
        if (symbols[i].id < 0) return 0;
    }
    for (int32_t i = 0; i < size; i++) offer(model, &count, i, size);
    while (count) {
        uint64_t best = take_best(model->heap, &count);
        int32_t position = (int32_t)(best & 0xFFFFFFFF);
        Symbol *left = &symbols[position];
        if (left->id < 0 || left->next >= size) continue;
        Symbol *right = &symbols[left->next];
        Merge *merge = find_merge(model, left->id, right->id);
        if (merge->rank != best >> 32) continue; /* One of the pair has merged with something else since. */
        left->id = merge->id;
        left->next = right->next;
        right->id = -1;
        if (left->next < size) symbols[left->next].previous = position;
        offer(model, &count, left->previous, size);
        offer(model, &count, position, size);
    }
    return 1;
}
