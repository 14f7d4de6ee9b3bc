/* Cutting UTF-8 text into words, as the pre-tokenizers' regular expressions do. */

/* The bits of a character's class. The o200k pattern counts marks, and letters that have no case, as both cases. */
enum { LETTER = 1, NUMBER = 2, SPACE = 4, MARK = 8, DIGIT = 16, UPPER = 32, LOWER = 64 };
/* The ways to cut. The last two are SentencePiece's, whose vocabularies are made of characters and not of bytes. */
enum { GPT2, QWEN2, QWEN3_5, LLAMA3, TEKKEN, O200K, UNCUT, AT_SPACES };

/* Text is read eight bytes at a time, so this many must be readable after its end. */
#define PADDING 24
#define EACH_BYTE 0x0101010101010101ull
#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "the first of eight bytes is taken to be the lowest"
#endif

typedef const uint8_t *Cursor;

static inline uint64_t eight_bytes(Cursor p) {
    uint64_t bytes;
    memcpy(&bytes, p, 8);
    return bytes;
}

/* The eight bytes at `p`, with zeros in place of all but the first `size`, which is from -24 to 24. */
static inline uint64_t first_bytes(Cursor p, ptrdiff_t size) {
    static const uint8_t masks[56] = {[0 ... 23] = 0xFF};
    return eight_bytes(p) & eight_bytes(masks + 24 - size);
}

static inline int char_size(Cursor p) { return *p < 0x80 ? 1 : *p < 0xE0 ? 2 : *p < 0xF0 ? 3 : 4; }

static inline int is_continuation(Cursor p) { return (*p & 0xC0) == 0x80; }

static inline Cursor char_before(Cursor p) {
    while (is_continuation(--p)) {}
    return p;
}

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

/* As `skip`, for a `mask` that holds a to z. Taking eight at a time spares each word a mispredicted branch. */
static inline Cursor skip_letters(const uint8_t *classes, Cursor p, Cursor end, int mask) {
    uint64_t tops = 0x80 * EACH_BYTE, others = 0;
    for (; p < end; p += 8) {
        uint64_t bytes = eight_bytes(p), low = (bytes & ~tops) | (mask & LETTER ? 0x20 * EACH_BYTE : 0);
        /* Each sum sets a byte's top bit: the first from a on, and the second past z. */
        others = (bytes | ~(low + (0x80 - 'a') * EACH_BYTE) | (low + (0x7F - 'z') * EACH_BYTE)) & tops;
        if (others) break;
    }
    if (others) p += __builtin_ctzll(others) / 8;
    return p >= end ? end : *p < 0x80 ? p : skip(classes, p, end, mask, 1);
}

/* Past 's|'t|'re|'ve|'m|'ll|'d, or `p` if there is none. */
static inline Cursor contraction(Cursor p, Cursor end, int any_case) {
    if (end - p < 2 || *p != '\'') return p;
    int lower = any_case ? 0x20 : 0, a = p[1] | lower, b = end - p > 2 ? p[2] | lower : 0;
    if (a == 's' || a == 't' || a == 'm' || a == 'd') return p + 2;
    if (((a == 'r' || a == 'v') && b == 'e') || (a == 'l' && b == 'l')) return p + 3;
    return any_case && code_point(p + 1) == 0x17F ? p + 3 : p; /* The long s folds to s. */
}

/* \s+(?!\S)|\s+ on the spaces [p, after): the last one is left for the word that follows. */
static inline Cursor spaces(Cursor p, Cursor after, Cursor end) {
    return after < end && char_before(after) > p ? char_before(after) : after;
}

/* GPT-2's pattern. Where digits are split off first, they have the class DIGIT alone, and end the text before them. */
static inline Cursor gpt2_word(const uint8_t *classes, Cursor p, Cursor end) {
    Cursor body = p + (*p == ' ' && p + 1 < end);
    int kind = classes[code_point(body)];
    if (kind & LETTER) return skip_letters(classes, body, end, LETTER);
    if (kind & NUMBER) return skip(classes, body, end, NUMBER, 1);
    if (kind & DIGIT) return p + char_size(p);
    if (kind & SPACE) {
        Cursor after = skip(classes, p, end, SPACE, 1);
        return after < end && classes[code_point(after)] & DIGIT ? after : spaces(p, after, end);
    }
    Cursor found = contraction(p, end, 0);
    return found > p ? found : skip(classes, body, end, LETTER | NUMBER | SPACE | DIGIT, 0);
}

/* Where the letters of [^\r\n\p{L}\p{N}]?LETTERS start, or NULL. */
static inline Cursor first_letter(const uint8_t *classes, Cursor p, Cursor end, int letters) {
    int kind = classes[code_point(p)];
    if (kind & letters) return p;
    Cursor next = p + char_size(p);
    return next < end && classes[code_point(next)] & letters && !(kind & NUMBER) && !is_newline(p) ? next : NULL;
}

/* The last branches of tiktoken's patterns: numbers, punctuation with line ends (or slashes) after it, and spaces. */
static inline Cursor other_word(const uint8_t *classes, Cursor p, Cursor end, int letters, int digits, int slashes) {
    Cursor next = p + char_size(p);
    if (classes[code_point(p)] & NUMBER) {
        while (--digits && next < end && classes[code_point(next)] & NUMBER) next += char_size(next);
        return next;
    }
    Cursor body = *p == ' ' ? next : p, after = skip(classes, body, end, letters | NUMBER | SPACE, 0);
    if (after > body) {
        while (after < end && (is_newline(after) || (slashes && *after == '/'))) after++;
        return after;
    }
    after = skip(classes, p, end, SPACE, 1);
    for (Cursor back = after; back > p; back--)
        if (is_newline(back - 1)) return back;
    return spaces(p, after, end);
}

/* The pattern of Qwen and Llama 3, which differ in what a letter is and in how many digits make a word. */
static inline Cursor cl100k_word(const uint8_t *classes, Cursor p, Cursor end, int letters, int digits) {
    Cursor found = contraction(p, end, 1);
    if (found > p) return found;
    Cursor body = first_letter(classes, p, end, letters);
    return body ? skip_letters(classes, body, end, letters) : other_word(classes, p, end, letters, digits, 0);
}

/* UPPER*LOWER+|UPPER+LOWER*, at a character that is one of the two. */
static inline Cursor cased_letters(const uint8_t *classes, Cursor p, Cursor end) {
    Cursor after = skip(classes, p, end, UPPER, 1);
    if (after < end && classes[code_point(after)] & LOWER) return skip_letters(classes, after, end, LOWER);
    /* The first branch now gives capitals back, until it ends with a character that counts as both. */
    for (Cursor back = after; back > p; back = char_before(back))
        if (classes[code_point(char_before(back))] & LOWER) return back;
    return after;
}

/* The o200k pattern, which starts a word at each capital. Tekken's has no contractions, and one digit to a word. */
static inline Cursor o200k_word(const uint8_t *classes, Cursor p, Cursor end, int is_tekken) {
    Cursor body = first_letter(classes, p, end, UPPER | LOWER);
    if (!body) return other_word(classes, p, end, LETTER, is_tekken ? 1 : 3, 1);
    Cursor after = cased_letters(classes, body, end);
    return is_tekken ? after : contraction(after, end, 1);
}

static inline Cursor next_word(int cutting, const uint8_t *classes, Cursor p, Cursor end) {
    if (cutting == GPT2) return gpt2_word(classes, p, end);
    if (cutting <= LLAMA3)
        return cl100k_word(classes, p, end, cutting == QWEN3_5 ? LETTER | MARK : LETTER, cutting == LLAMA3 ? 3 : 1);
    if (cutting <= O200K) return o200k_word(classes, p, end, cutting == TEKKEN);
    Cursor space = cutting == AT_SPACES ? memchr(p + 1, ' ', end - p - 1) : NULL;
    return space ? space : end;
}
