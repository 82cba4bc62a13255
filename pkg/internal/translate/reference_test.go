package translate

import (
	"os"
	"strings"
	"testing"
)

func TestTheReferenceNamesEveryKindOfSecret(t *testing.T) {
	page, err := os.ReadFile("../../../docs/class-keys.md")
	if err != nil {
		t.Fatal(err)
	}
	for _, kind := range secretKinds() {
		if !strings.Contains(string(page), "`"+kind.name+"`") || !strings.Contains(string(page), "`"+kind.old) {
			t.Errorf("the comment on csiPrefix lacks %+v; add it, and run make generate", kind)
		}
	}
}
