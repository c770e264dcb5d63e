-- Answers JSON requests, framed as maple_core.children says, so that pandoc starts once for many documents.

local function read(request)
  -- The empty list is pandoc's sandbox: the reader sees no file and no network.
  local ok, result = pcall(pandoc.read, request.text, request.format, nil, {})
  return ok and result or { error = tostring(result) }
end

local function mathml(request)
  local blocks = {}
  for i, formula in ipairs(request.formulas) do
    local math = pandoc.Math(formula[2] and "DisplayMath" or "InlineMath", formula[1])
    blocks[i] = pandoc.Para { math }
  end
  local options = { html_math_method = "mathml", wrap_text = "none" }
  return { html = pandoc.write(pandoc.Pandoc(blocks), "html", options) }
end

for header in io.stdin:lines(4) do
  local length = string.unpack(">I4", header)
  local request = pandoc.json.decode(io.read(length), false)
  local log, answer = pandoc.log.silence(function()
    return (request.formulas and mathml or read)(request)
  end)
  io.write(string.pack(">s4", pandoc.json.encode { answer = answer, log = log }))
  io.flush()
end
