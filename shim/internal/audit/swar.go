package audit

// The functions in this file test all eight bytes of a little-endian word at once, a technique known as SWAR (SIMD
// within a register). They rely on the fact that subtracting n from an ASCII byte sets its top bit if the byte is
// below n.
//
// A result has the top bit set in the first byte that matches, and in no earlier byte. The later bytes are
// meaningless, because a borrow or carry can spread into them.

const (
	eachByte = 0x0101010101010101
	topBits  = 0x8080808080808080
)

// notPrintableASCII matches a control character, DEL or a non-ASCII byte.
func notPrintableASCII(word uint64) uint64 {
	return (word | (word - eachByte*' ') | (word + eachByte)) & topBits
}

// notPlain matches the bytes that need attention in a JSON string: a quote, a backslash, a control character or a
// non-ASCII byte.
func notPlain(word uint64) uint64 {
	quotes, backslashes := word^(eachByte*'"'), word^(eachByte*'\\')
	return (word | (word - eachByte*' ') | (quotes - eachByte) | (backslashes - eachByte)) & topBits
}
