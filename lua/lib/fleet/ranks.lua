-- The stats of an engine's data-parallel ranks. They are JSON in its record's `ranks`, and what
-- they add up to stays in the record's other fields.
--export engine_of, link_ranks, new_rank, charge_rank, take_rank_turn

-- The address in a backend's or a rank's name.
local function engine_of(name)
  return string.match(name, '^[^#]*')
end

-- Lets each rank inherit from its engine. Requests that no rank was charged for count for all.
local function link_ranks(backend)
  local ranks, unplaced = backend.ranks, backend.requests
  for _, rank in ipairs(ranks) do
    unplaced = unplaced - rank.requests
  end
  local shared = {
    engine = backend, capacity = backend.capacity / #ranks, excess = (backend.excess + math.max(0, unplaced)) / #ranks,
  }
  local inheritance = { __index = setmetatable(shared, { __index = backend }) }
  for _, rank in ipairs(ranks) do
    setmetatable(rank, inheritance)
  end
end

local function new_rank(address, number)
  return {
    name = address .. '#' .. number, rank = number, load = 0, requests = 0, backlog = 0, written = 0, turn = 0,
    kv_limit = 0, busy_until = 0, longest = 0, longest_at = 0,
  }
end

local function charge_rank(ranks, charge, sign)
  local rank = charge.rank and ranks[charge.rank + 1]
  if rank then
    rank.load = rank.load + sign * charge.load
    rank.requests = rank.requests + (charge.is_holding and 0 or sign)
    rank.backlog = rank.backlog + sign * (charge.work or 0)
  end
end

-- Of equal ranks, the one that has waited longest wins.
local function take_rank_turn(chosen)
  for _, rank in ipairs(chosen.ranks) do
    chosen.turn = math.max(chosen.turn, rank.turn + 1)
  end
end
