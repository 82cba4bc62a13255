package stalls_test

import (
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/csi-outrigger/outrigger/test/internal/tools"
)

// The three lists are held to the source, so that an input, a wait or a stored error cannot be added without its row.

func internalDir(t *testing.T) string {
	root, err := tools.Root()
	if err != nil {
		t.Fatal(err)
	}
	return filepath.Join(root, "pkg", "internal")
}

// source returns the text of a file, by its path from pkg/internal.
func source(t *testing.T, path string) string {
	text, err := os.ReadFile(filepath.Join(internalDir(t), path))
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

// functions returns the text of each of the sidecar's functions, as "package.function" or "package.Type.method".
func functions(t *testing.T) map[string]string {
	all := map[string]string{}
	err := filepath.WalkDir(internalDir(t), func(path string, _ fs.DirEntry, err error) error {
		if err != nil || !strings.HasSuffix(path, ".go") || strings.HasSuffix(path, "_test.go") || strings.Contains(path, "/internal/plugin/") {
			return err
		}
		text, err := os.ReadFile(path)
		if err != nil {
			return err
		}
		file, err := parser.ParseFile(token.NewFileSet(), path, text, 0)
		if err != nil {
			return err
		}
		for _, decl := range file.Decls {
			if f, isFunction := decl.(*ast.FuncDecl); isFunction {
				all[file.Name.Name+"."+nameOf(f)] = string(text[f.Pos()-file.FileStart : f.End()-file.FileStart])
			}
		}
		return nil
	})
	if err != nil {
		t.Fatal(err)
	}
	return all
}

func nameOf(f *ast.FuncDecl) string {
	if f.Recv == nil {
		return f.Name.Name
	}
	return strings.TrimPrefix(types.ExprString(f.Recv.List[0].Type), "*") + "." + f.Name.Name
}

func expectSame(t *testing.T, what string, inSource, inRows []string) {
	t.Helper()
	have, covered := sets.New(inSource...), sets.New(inRows...)
	if !have.Equal(covered) {
		t.Errorf("of %s, these have no row: %q, and these rows are for none: %q",
			what, sets.List(have.Difference(covered)), sets.List(covered.Difference(have)))
	}
}
