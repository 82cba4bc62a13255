// Package place says which storage the deletion of a volume would erase: its handle, however the
// driver spells it, and for some volumes also a path. All that is known of particular drivers is in drivers.go,
// and what is known of their lists in lists.go.
package place

import (
	"crypto/sha256"
	"fmt"
	"path"
	"strings"
	"unicode"
)

// Path is a directory, a share or the like, as in "dir:nfs.example.com/srv/shop". The empty Path is none.
//
// It is stored on PVs, so its form is fixed: a kind, a colon, where the storage is, and then a slash before each step.
// Only paths of one driver can be compared.
type Path string

// A path that is cut short stands for all that is below it, so the limits can keep data but cannot lose any.
const (
	maxSteps     = 32
	maxStepBytes = 128
	digestBytes  = 16
)

// Contains reports whether other is p or below it.
func (p Path) Contains(other Path) bool {
	return p != "" && (other == p || strings.HasPrefix(string(other), string(p)+"/"))
}

// IsExact reports whether a path says where its storage is. Any other is too wide on purpose: two volumes that have it may be apart.
func (p Path) IsExact() bool {
	kind, _, _ := strings.Cut(string(p), ":")
	return kind == "dir" || kind == "smb" || kind == "efs"
}

// IsApartFrom reports whether two paths are known to be different storage. Those of two servers are not, since one can have two names.
func (p Path) IsApartFrom(other Path) bool {
	root, _, _ := strings.Cut(string(p), "/")
	return Path(root).Contains(other) && !p.Contains(other)
}

// Lineage returns p and then every path above it.
func (p Path) Lineage() []Path {
	if p == "" {
		return nil
	}
	lineage := []Path{p}
	for end := len(p) - 1; end > 0; end-- {
		if p[end] == '/' {
			lineage = append(lineage, p[:end])
		}
	}
	return lineage
}

// newPath joins the directories as a file system would. ".." cannot leave where.
func newPath(kind, where string, directories ...string) Path {
	parts := []string{kind + ":" + escape(where)}
	for step := range strings.SplitSeq(path.Clean("/"+strings.Join(directories, "/")), "/") {
		if step != "" && len(parts) <= maxSteps {
			parts = append(parts, escape(step))
		}
	}
	return Path(strings.Join(parts, "/"))
}

// escape returns a short and printable step, which no other text gives.
func escape(text string) string {
	var b strings.Builder
	for _, c := range []byte(text) {
		if c <= ' ' || c >= '~' || strings.IndexByte(`/%"'\`+"`", c) >= 0 {
			fmt.Fprintf(&b, "%%%02X", c)
		} else {
			b.WriteByte(c)
		}
	}
	if b.Len() <= maxStepBytes {
		return b.String()
	}
	digest := sha256.Sum256([]byte(text))
	return fmt.Sprintf("%s~%x", b.String()[:maxStepBytes-2*digestBytes-1], digest[:digestBytes])
}

// named returns the row of the driver with that name, or an empty one.
func named(name string) *driver {
	for i := range drivers {
		if name != "" && drivers[i].name == name {
			return &drivers[i]
		}
	}
	return &driver{}
}

// Handle returns a key for indexes, which all handles of the same storage have. Different volumes can have one key: ask [SameHandle].
func Handle(driver, handle string) string {
	if d := named(driver); d.handle != nil && handle != "" {
		return d.handle(handle)
	}
	return handle
}

// SameHandle reports whether two handles name the same storage, or may do so because one leaves a part open.
func SameHandle(driver, a, b string) bool {
	if a == "" || b == "" || Handle(driver, a) != Handle(driver, b) {
		return false
	}
	same := named(driver).same
	return same == nil || same(a, b)
}

// FateOfHandle is [FateOf] for a volume that has its onDelete from the driver's settings, which only its handle shows.
func FateOfHandle(driver, handle string) Fate {
	field, fields := named(driver).onDeleteField, strings.Split(handle, "#")
	if field == 0 || field >= len(fields) {
		return Erased
	}
	return parseFate(fields[field])
}

// HandleIsClaimName reports whether a handle is its claim's name, alone or joined to its namespace in either order. A driver may put
// a prefix before it, and after the two together a suffix. A handle that has the volume's own name is that volume's alone.
func HandleIsClaimName(handle, namespace, claim, volume string) bool {
	if claim == "" || !strings.Contains(handle, claim) || volume != "" && strings.Contains(handle, volume) {
		return false
	}
	padded, name, space := wordsOf(handle), wordsOf(claim), wordsOf(namespace)
	isJoined := strings.Contains(padded, space+name[1:]) || strings.Contains(padded, name+space[1:])
	return isJoined || strings.HasSuffix(padded, name) || handle == namespace+claim || handle == claim+namespace
}

// wordsOf returns a text's letters and digits, with one space before and after each run of them.
func wordsOf(text string) string {
	isJoint := func(r rune) bool { return !unicode.IsLetter(r) && !unicode.IsDigit(r) }
	return " " + strings.Join(strings.FieldsFunc(text, isJoint), " ") + " "
}
