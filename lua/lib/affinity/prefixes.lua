-- Which backends probably have the start of a prompt in their cache. docs/scheduling.md explains
-- the rules. A demand's `marks` are hashes of ever longer prefixes, which end at `lengths`.
-- A mark's entry is its strain, and then for each holder: address, cache and tokens written.
--include lib/choose
--include lib/affinity/recent

local MAX_HOLDERS = 4
-- Load that is worth waiting behind: for a prefiller, per unit of load that its cache saves,
-- and for a mixed backend, whose load is in tokens, per token.
local PREFILLER_PATIENCE, MIXED_PATIENCE = 12, 4
local STRAIN_OF_A_FORK = 0.25
-- A guess that is too high costs nothing, and one that is too low loses hits.
local CAPACITY_MARGIN, UNKNOWN_CAPACITY = 2, 4e6

local function read_entry(text)
  local holders = { strain = tonumber(string.match(text, '%S+')) }
  for stamp, address, cache, written in string.gmatch(text, '( (%S+) (%d+) (%d+))') do
    local backend = standing_of(address)
    local capacity = backend.capacity > 0 and backend.capacity * CAPACITY_MARGIN or UNKNOWN_CAPACITY
    if backend.cache == cache and backend.written - written <= capacity then
      holders[#holders + 1] = { address = address, stamp = stamp }
    end
  end
  return #holders > 0 and holders or nil
end

-- Returns {entries: by mark, deepest: the last mark with holders, common: the last that all have,
-- holders: addresses, shares: address -> the part of the prompt that it has}.
local function look_up(demand)
  local hits = { entries = {}, holders = {}, shares = {}, common = 0, common_share = 0 }
  local texts = demand.marks and read_recent('prefixes', demand.marks) or {}
  for mark = #texts, 1, -1 do
    local entry, share = texts[mark] and read_entry(texts[mark]), demand.lengths[mark] / demand.length
    if entry then
      hits.entries[mark], hits.deepest = entry, hits.deepest or mark
      if #entry == MAX_HOLDERS then
        hits.common, hits.common_share = mark, share
        break
      end
      for _, holder in ipairs(entry) do
        if not hits.shares[holder.address] then
          hits.holders[#hits.holders + 1], hits.shares[holder.address] = holder.address, share
        end
      end
    end
  end
  return hits
end

-- The holder that is worth more than the least loaded backend, if any, and the strain of using it.
local function best_holder(field, hits, demand)
  local best, lowest, strain = nil, field.score, 0
  for _, address in ipairs(hits.holders) do
    local score = not field.shunned[address] and score_in(field.pools, address)
    if score then
      local backend = standing_of(address)
      local patience = backend.role == 'prefill' and PREFILLER_PATIENCE * rules.token_cost
        or MIXED_PATIENCE
      local worth = patience * demand.tokens * (hits.shares[address] - hits.common_share)
        / backend.weight
      local cost = score - worth * (1 - hits.entries[hits.deepest].strain)
      -- Of two equal holders, the one that was used last comes first, and loses.
      if cost < lowest or (best and cost == lowest) then
        best, lowest, strain = address, cost, (score - field.score) / worth
      end
    end
  end
  return best, strain
end

-- Enters `address` as a holder of every mark, and returns the share that it had already.
-- Its new count of tokens is stored together with its charge.
local function remember(address, hits, demand, strain)
  local backend, share = standing_of(address), hits.shares[address] or hits.common_share
  backend.written = backend.written + math.ceil(demand.tokens * (1 - share))
  local own, entries = ' ' .. address .. ' ' .. backend.cache .. ' ' .. whole(backend.written), {}
  for mark = math.max(hits.common, 1), #demand.marks do
    local entry, stamps, new_strain = hits.entries[mark] or {}, { own }, '0'
    for _, holder in ipairs(entry) do
      if holder.address ~= address then
        stamps[#stamps + 1] = #stamps < MAX_HOLDERS and holder.stamp or nil
      elseif mark == hits.deepest then
        local more = strain + (mark < #demand.marks and STRAIN_OF_A_FORK or 0)
        new_strain = string.format('%.3f', math.min(1, entry.strain + more))
      else
        new_strain = entry.strain
      end
    end
    entries[#entries + 1] = demand.marks[mark]
    entries[#entries + 1] = new_strain .. table.concat(stamps)
  end
  write_recent('prefixes', entries, rules.prefix_index_size)
  return share
end
