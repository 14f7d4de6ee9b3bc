/* Cutting UTF-8 text into words, as the pre-tokenizers' regular expressions do. */

enum { LETTER = 1, NUMBER = 2, SPACE = 4, MARK = 8, DIGIT = 16 };
enum { GPT2, GPT2_DIGITS, QWEN2, QWEN3_5, LLAMA3 };

typedef const uint8_t *Cursor;

static inline int char_size(Cursor p) { return *p < 0x80 ? 1 : *p < 0xE0 ? 2 : *p < 0xF0 ? 3 : 4; }

static inline uint32_t code_point(Cursor p) {
    if (*p < 0x80) return *p;
    if (*p < 0xE0) return (p[0] & 0x1F) << 6 | (p[1] & 0x3F);
    if (*p < 0xF0) return (p[0] & 0x0F) << 12 | (p[1] & 0x3F) << 6 | (p[2] & 0x3F);
    return (p[0] & 0x07) << 18 | (p[1] & 0x3F) << 12 | (p[2] & 0x3F) << 6 | (p[3] & 0x3F);
}

static inline int is_newline(Cursor p) { return *p == '\n' || *p == '\r'; }

/* Past the characters that have one of the bits of `mask` (when `wanted` is 1), or none of them (0). */
static inline Cursor skip(const uint8_t *classes, Cursor p, Cursor end, int mask, int wanted) {
    while (p < end && ((classes[code_point(p)] & mask) != 0) == wanted) p += char_size(p);
    return p;
}

/* 's|'t|'re|'ve|'m|'ll|'d, or NULL. */
static inline Cursor contraction(Cursor p, Cursor end, int any_case) {
    if (*p != '\'' || end - p < 2) return NULL;
    int lower = any_case ? 0x20 : 0, a = p[1] | lower, b = end - p > 2 ? p[2] | lower : 0;
    if (a == 's' || a == 't' || a == 'm' || a == 'd') return p + 2;
    if (((a == 'r' || a == 'v') && b == 'e') || (a == 'l' && b == 'l')) return p + 3;
    return any_case && code_point(p + 1) == 0x17F ? p + 3 : NULL; /* The long s folds to s. */
}

/* \s+(?!\S)|\s+ on the spaces [p, after): the last one is left for the word that follows. */
static inline Cursor spaces(Cursor p, Cursor after, Cursor end) {
    if (after == end) return after;
    Cursor last = after - 1;
    while ((*last & 0xC0) == 0x80) last--;
    return last > p ? last : after;
}

static inline Cursor gpt2_word(const uint8_t *classes, Cursor p, Cursor end) {
    Cursor found = contraction(p, end, 0);
    if (found) return found;
    Cursor body = *p == ' ' && p + 1 < end ? p + 1 : p;
    int kind = classes[code_point(body)];
    if (kind & (LETTER | NUMBER)) return skip(classes, body, end, kind & (LETTER | NUMBER), 1);
    if (!(kind & SPACE)) return skip(classes, body, end, LETTER | NUMBER | SPACE, 0);
    return spaces(p, skip(classes, p, end, SPACE, 1), end);
}

/* The pattern of Qwen and Llama 3, which differ in what a letter is and in how many digits make a word. */
static inline Cursor tiktoken_word(const uint8_t *classes, Cursor p, Cursor end, int letters, int digits) {
    Cursor found = contraction(p, end, 1), next = p + char_size(p);
    if (found) return found;
    int kind = classes[code_point(p)];
    if (kind & NUMBER) {
        while (--digits && next < end && classes[code_point(next)] & NUMBER) next += char_size(next);
        return next;
    }
    if (kind & letters || (!is_newline(p) && next < end && classes[code_point(next)] & letters))
        return skip(classes, next, end, letters, 1);
    Cursor body = *p == ' ' ? next : p, after = skip(classes, body, end, letters | NUMBER | SPACE, 0);
    if (after > body) {
        while (after < end && is_newline(after)) after++;
        return after;
    }
    after = skip(classes, p, end, SPACE, 1);
    for (Cursor back = after; back > p; back--)
        if (is_newline(back - 1)) return back;
    return spaces(p, after, end);
}

static inline Cursor next_word(int cutting, const uint8_t *classes, Cursor p, Cursor end) {
    if (cutting <= GPT2_DIGITS) return gpt2_word(classes, p, end);
    return tiktoken_word(classes, p, end, cutting == QWEN3_5 ? LETTER | MARK : LETTER, cutting == LLAMA3 ? 3 : 1);
}

/* The end of the stretch that is cut on its own: with GPT2_DIGITS, each digit and each run between digits. */
static inline Cursor next_stretch(int cutting, const uint8_t *classes, Cursor p, Cursor end) {
    if (cutting != GPT2_DIGITS) return end;
    return classes[code_point(p)] & DIGIT ? p + char_size(p) : skip(classes, p, end, DIGIT, 0);
}
