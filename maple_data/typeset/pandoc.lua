-- Answers one line of JSON with another, so that pandoc starts once for many documents.

local function read(question)
  -- The empty list is pandoc's sandbox: the reader sees no file and no network.
  local ok, result = pcall(pandoc.read, question.text, question.format, nil, {})
  return ok and result or { error = tostring(result) }
end

local function mathml(question)
  local blocks = {}
  for i, formula in ipairs(question.formulas) do
    local math = pandoc.Math(formula[2] and "DisplayMath" or "InlineMath", formula[1])
    blocks[i] = pandoc.Para { math }
  end
  local options = { html_math_method = "mathml", wrap_text = "none" }
  return { html = pandoc.write(pandoc.Pandoc(blocks), "html", options) }
end

for line in io.lines() do
  local question = pandoc.json.decode(line, false)
  local log, answer = pandoc.log.silence(function()
    return (question.formulas and mathml or read)(question)
  end)
  io.write(pandoc.json.encode { answer = answer, log = log }, "\n")
  io.flush()
end
