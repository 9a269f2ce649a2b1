-- An engine with data-parallel ranks is one backend, and its ranks compete within it.
--
-- `backend.ranks` lists them, and is nil for an engine with one. A rank looks like a backend to
-- `fits` and `score`. It has its own load, memory and prefixes, a `name` and its number `rank`,
-- and the rest from its `engine`.
--include lib/scheduling/score
--export best_within

-- What a request can expect if the engine chooses its rank.
local function mean_rank(backend)
  local mean, count = {}, #backend.ranks
  for _, figure in ipairs({ 'load', 'requests', 'backlog', 'kv_limit', 'capacity', 'excess' }) do
    mean[figure] = backend[figure] / count
  end
  mean.engine = backend
  return setmetatable(mean, { __index = backend })
end

-- Most backends lose on their score, and then need not be filtered.
local function score_if_it_fits(request, backend, config, to_beat)
  local its_score = score(request, backend, config)
  return its_score < to_beat and fits(request, backend, config) and its_score or nil
end

local function candidates_among(ranks, request, wanted)
  local only, avoided = ranks[(request.rank or wanted or -1) + 1], request.avoided_ranks
  if only and (request.rank or not avoided[only.name]) then
    return { only }
  end
  local others = {}
  for _, rank in ipairs(avoided[1] and ranks or NONE) do
    others[#others + 1] = not avoided[rank.name] and rank or nil
  end
  return others[1] and others or ranks
end

-- Returns what to charge, the backend or its best rank, and its score; no score if none has room
-- and scores below `to_beat`. `wanted` is the number of a rank that the request is tied to.
local function best_within(backend, request, config, to_beat, wanted)
  local ranks = backend.ranks
  if not ranks then
    return backend, score_if_it_fits(request, backend, config, to_beat)
  elseif request.rank and not ranks[request.rank + 1] then
    return backend, score_if_it_fits(request, mean_rank(backend), config, to_beat)
  end
  local best, lowest
  for _, rank in ipairs(candidates_among(ranks, request, wanted)) do
    local its_score = score_if_it_fits(request, rank, config, to_beat)
    if its_score and (not lowest or its_score < lowest or (its_score == lowest and rank.turn < best.turn)) then
      best, lowest = rank, its_score
    end
  end
  return best, lowest
end
