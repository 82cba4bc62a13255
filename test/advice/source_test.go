package advice_test

import (
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/util/sets"

	lists "github.com/csi-outrigger/outrigger/test/released"
)

type step struct {
	text         string
	isLastResort bool
}

// pattern matches the step with any names in it, as whole lines. That of no step matches no advice.
func (s step) pattern() *regexp.Regexp {
	if s.text == "" {
		return regexp.MustCompile(`^$`)
	}
	return regexp.MustCompile(`(?m)^` + strings.ReplaceAll(regexp.QuoteMeta(s.text), "%s", ".+") + `$`)
}

// source is what the package diagnose can say.
type source struct {
	steps map[string]step
	codes map[string]bool
}

func readSource(t *testing.T) source {
	paths, err := filepath.Glob("../../pkg/internal/plugin/diagnose/*.go")
	if err != nil {
		t.Fatal(err)
	}
	found, files := source{map[string]step{}, map[string]bool{}}, token.NewFileSet()
	var parsed []*ast.File
	for _, path := range slices.DeleteFunc(paths, func(path string) bool { return strings.HasSuffix(path, "_test.go") }) {
		file, err := parser.ParseFile(files, path, nil, 0)
		if err != nil {
			t.Fatal(err)
		}
		parsed = append(parsed, file)
		for node := range ast.Preorder(file) {
			found.addStep(node)
			if filepath.Base(path) != "advice.go" && makesUpAdvice(node) {
				t.Errorf("%s: advice must come from a constant, so that this test can see it", files.Position(node.Pos()))
			}
		}
	}
	for _, argument := range lists.CodeArguments(parsed) {
		found.codes[textOf(argument)] = true
	}
	return found
}

func (s source) addStep(node ast.Node) {
	spec, isValue := node.(*ast.ValueSpec)
	if !isValue {
		return
	}
	if kind := types.ExprString(spec.Type); kind == "harmless" || kind == "lastResort" {
		s.steps[spec.Names[0].Name] = step{textOf(spec.Values[0]), kind == "lastResort"}
	}
}

// makesUpAdvice reports whether a node turns text into advice.
func makesUpAdvice(node ast.Node) bool {
	isStep := func(name string) bool { return name == "harmless" || name == "lastResort" }
	switch node := node.(type) {
	case *ast.CompositeLit:
		if table, isMap := node.Type.(*ast.MapType); isMap && isStep(types.ExprString(table.Value)) {
			return slices.ContainsFunc(node.Elts, func(e ast.Expr) bool { return textOf(e.(*ast.KeyValueExpr).Value) != "" })
		}
		return types.ExprString(node.Type) == "advice" && len(node.Elts) > 0
	case *ast.CallExpr:
		i, takesStep := map[string]int{"or": 0, "findLastResort": 2}[calleeOf(node)]
		return isStep(calleeOf(node)) || takesStep && textOf(node.Args[i]) != ""
	}
	return false
}

func calleeOf(call *ast.CallExpr) string {
	name := types.ExprString(call.Fun)
	return name[strings.LastIndex(name, ".")+1:]
}

// textOf joins the literals of a sum. It is "" for any other expression.
func textOf(e ast.Expr) string {
	switch e := e.(type) {
	case *ast.BinaryExpr:
		return textOf(e.X) + textOf(e.Y)
	case *ast.BasicLit:
		text, _ := strconv.Unquote(e.Value)
		return text
	}
	return ""
}

func expectSame(t *testing.T, what string, inSource, inRows []string) {
	t.Helper()
	if have, covered := sets.New(inSource...), sets.New(inRows...); !have.Equal(covered) {
		t.Errorf("these %s have no row: %q, and these rows are for none: %q",
			what, sets.List(have.Difference(covered)), sets.List(covered.Difference(have)))
	}
}
