package plugin_test

import (
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"maps"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
)

// findings has doctor's advice by code.
func (s scenario) findings() map[string]string {
	type checkUp struct {
		Drivers []struct{ Findings []struct{ Code, Fix string } }
	}
	byCode := map[string]string{}
	for _, driver := range decode[checkUp](s, s.run("doctor", s.DriverName, "-o", "json")).Drivers {
		for _, finding := range driver.Findings {
			byCode[finding.Code] = finding.Fix
		}
	}
	return byCode
}

// followDoctor waits for a finding whose advice has some words, takes the steps, and waits for the finding to end.
func (s scenario) followDoctor(code, words string, steps func(advice string)) {
	s.T.Helper()
	var advice string
	s.Eventually("doctor to find "+code, func() error {
		all := s.findings()
		if advice = all[code]; !strings.Contains(advice, words) {
			return fmt.Errorf("no %q in its advice: %v", words, all)
		}
		return nil
	})
	steps(advice)
	s.Until("the end of "+code, func() bool { return s.findings()[code] == "" })
}

// followCheck does the same for --check, whose output has no codes. The steps return the check that must then pass.
func (s scenario) followCheck(code string, check []string, words []string, steps func(output string) []string) {
	s.T.Helper()
	s.T.Logf("Following the advice for %s", code)
	r := s.says(strings.Join(check, " "), stuck, words...)
	s.says(strings.Join(steps(r.stdout), " "), fine, "Nothing stands in the way")
}

func TestTheAdviceForEveryCodeOfDoctorAndCheckIsFollowed(t *testing.T) {
	t.Parallel()
	const plugin = "../../pkg/internal/plugin/"
	byDoctor, byCheck := codesPassedTo(t, "followDoctor", "*_test.go"), codesPassedTo(t, "followCheck", "*_test.go")
	for _, code := range codesPassedTo(t, "find", plugin+"doctor/*.go") {
		if !slices.Contains(byDoctor, code) && !slices.Contains(byCheck, code) {
			t.Errorf("no test calls followDoctor for %s", code)
		}
	}
	for _, code := range codesPassedTo(t, "find", plugin+"preflight/*.go", plugin+"doctor/preview.go") {
		if !slices.Contains(byCheck, code) {
			t.Errorf("no test calls followCheck for %s", code)
		}
	}
}

// codesPassedTo returns the first arguments of all calls to a method in some files.
func codesPassedTo(t *testing.T, method string, patterns ...string) []string {
	codes := map[string]bool{}
	for _, file := range parseFiles(t, patterns) {
		for node := range ast.Preorder(file) {
			call, isCall := node.(*ast.CallExpr)
			if !isCall || !strings.HasSuffix(types.ExprString(call.Fun), "."+method) {
				continue
			}
			code, err := strconv.Unquote(types.ExprString(call.Args[0]))
			if err != nil {
				t.Errorf("the code in %s must be a literal, so that this test can see it", types.ExprString(call))
			}
			codes[code] = true
		}
	}
	if len(codes) == 0 {
		t.Fatalf("nothing in %s calls %s", patterns, method)
	}
	return slices.Sorted(maps.Keys(codes))
}

func parseFiles(t *testing.T, patterns []string) (files []*ast.File) {
	for _, pattern := range patterns {
		paths, err := filepath.Glob(pattern)
		if err != nil || len(paths) == 0 {
			t.Fatalf("no file matches %s: %v", pattern, err)
		}
		for _, path := range paths {
			file, err := parser.ParseFile(token.NewFileSet(), path, nil, 0)
			if err != nil {
				t.Fatal(err)
			}
			files = append(files, file)
		}
	}
	return files
}
