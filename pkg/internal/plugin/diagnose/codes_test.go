package diagnose_test

import (
	"go/token"
	"go/types"
	"maps"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	lists "github.com/csi-outrigger/outrigger/test/released"
)

// A code that is changed in only one of the places that give it shows as one that the docs lack.
func TestTheFindingCodesStay(t *testing.T) {
	given := givenCodes(t)
	lists.Expect(t, "finding-codes", given)
	if diff := cmp.Diff(documentedCodes(t), given); diff != "" {
		t.Errorf("the codes in docs/plugin.md (-) are not those that a finding can have (+):\n%s", diff)
	}
}

func documentedCodes(t *testing.T) (codes []string) {
	page, err := os.ReadFile("../../../../docs/plugin.md")
	if err != nil {
		t.Fatal(err)
	}
	_, table, _ := strings.Cut(string(page), "| Code | Meaning |")
	table, _, _ = strings.Cut(table, "\n\n")
	for _, match := range regexp.MustCompile("(?m)^\\| `(\\w+)`").FindAllStringSubmatch(table, -1) {
		codes = append(codes, match[1])
	}
	slices.Sort(codes)
	return codes
}

// givenCodes returns all that this package passes for a parameter named code. Other tests show when each is given.
func givenCodes(t *testing.T) []string {
	files := token.NewFileSet()
	codes := map[string]bool{}
	for _, argument := range lists.CodeArguments(lists.Source(t, files)) {
		code, err := strconv.Unquote(types.ExprString(argument))
		if err != nil {
			t.Errorf("%s: a code must be a literal, so that this test can see it", files.Position(argument.Pos()))
		}
		codes[code] = true
	}
	return slices.Sorted(maps.Keys(codes))
}
