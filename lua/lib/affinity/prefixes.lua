-- The prefix index: which backends probably have the start of a prompt in their cache. Decoders have their own.
-- A request has the hashes of ever longer prefixes of its prompt. The entry for a hash is its spill pressure,
-- the prompts that have branched off there, and then for each holder: name, cache and stamp; see lru.lua.
-- docs/internals.md explains the rules.
local lru, recent, stats = require('affinity/lru'), require('affinity/recent'), require('fleet/stats')
local tuning, util = require('tuning'), require('util')

local prefixes = {}

local function read_entry(tx, text)
  local pressure, forks = string.match(text, '^([%d.]+)/?(%d*)')
  local entry = { spill_pressure = tonumber(pressure), forks = tonumber(forks) or 0 }
  for words, name, cache, stamp in string.gmatch(text, '( (%S+) (%d+) (%d+))') do
    local backend = stats.named(tx, name)
    if backend and backend.cache == cache then
      local depth, time = lru.find(tx, backend, tonumber(stamp))
      local holder = { backend = backend, words = words, stamp = tonumber(stamp), depth = depth, time = time }
      entry[#entry + 1] = depth <= tuning.MAX_DEPTH * lru.size(backend) and holder or nil
    end
  end
  return entry
end

-- Returns whether it has the prefix, or had it until lately.
local function note_holder(prefix, holder, share, tokens)
  local name = holder.backend.name
  local depth = (holder.depth + share * tokens) / lru.size(holder.backend) -- the end of a prompt is evicted first
  local likely = depth <= 1 and share or share * tuning.CHANCE_BEYOND_SIZE / depth
  local last_use = prefix.last_use[name]
  if not last_use then
    prefix.holders[#prefix.holders + 1] = holder.backend
    prefix.last_use[name] = { share = share, depth = depth, stamp = holder.stamp, shared = 0 }
  elseif holder.stamp > last_use.stamp then
    last_use.shared = math.max(last_use.shared, share)
  end
  prefix.likely_shares[name] = math.max(likely, prefix.likely_shares[name] or 0)
  prefix.cached_share = math.max(prefix.cached_share, depth <= 1 and share or 0)
  prefix.shares[name] = prefix.shares[name] or (depth <= tuning.CAPACITY_MARGIN and share) or nil
  return depth <= tuning.CAPACITY_MARGIN
end

-- Shares are parts of the prompt. Returns:
--   holders         their stats, from the one that was sent most
--   shares          name -> what it has, or had until lately
--   likely_shares   name -> what it can be expected to have
--   last_use        name -> the `share` that it was sent, its `depth` in sizes of the cache, and what later prompts `shared`
--   known_share     the most that any was sent, and `used_at`, when
--   cached_share    the most that any still has
--   common_share    what counts as cached everywhere
--   spill_pressure  from 0 to 1: how much of a holder's advantage is used up
--   entries, deepest, common  by the number of their hash; the last with holders; the last that all have
function prefixes.look_up(tx, request, index)
  local prefix = {
    key = tx:key(index), entries = {}, holders = {}, shares = {}, likely_shares = {}, last_use = {},
    known_share = 0, cached_share = 0, common = 0, common_share = 0, spill_pressure = 0,
  }
  local texts, read = recent.read(prefix.key, request.prefix_hashes), {}
  for i = #texts, 1, -1 do
    local entry = texts[i] and (read[texts[i]] or read_entry(tx, texts[i]))
    if entry then
      local share, count = request.lengths[i] / request.length, 0
      read[texts[i]], prefix.entries[i], prefix.known_share = entry, entry, math.max(prefix.known_share, share)
      if entry[1] and not prefix.deepest then
        prefix.deepest, prefix.spill_pressure, prefix.used_at = i, entry.spill_pressure, entry[1].time
      end
      for n, holder in ipairs(entry) do
        -- The backend that answered the turn before also has its answer.
        local has_answer = n == 1 and i == request.last_turn and i == prefix.deepest and holder.backend.role ~= 'prefill'
        count = count + (note_holder(prefix, holder, has_answer and request.answered / request.length or share, request.tokens) and 1 or 0)
      end
      -- One conversation that has moved a few times is not everywhere.
      if count >= tuning.MAX_HOLDERS and entry.forks >= tuning.MAX_HOLDERS - 1 then
        prefix.common, prefix.common_share = i, share
        break
      end
    end
  end
  for name, share in pairs(prefix.shares) do
    prefix.shares[name] = share > prefix.common_share and share or nil
  end
  return prefix
end

-- The parts of the prompt that the backend has been sent before, beyond what all have.
local function reused_parts(request, prefix, backend)
  local parts, start = {}, request.lengths[prefix.common] or 0
  for i = prefix.common + 1, prefix.deepest or 0 do
    for _, holder in ipairs(prefix.entries[i] or util.NONE) do
      if holder.backend.name == backend.name then
        parts[#parts + 1], start = { holder.stamp, request.tokens * (request.lengths[i] - start) / request.length }, request.lengths[i]
      end
    end
  end
  return parts
end

-- The text of an entry whose first holder is now `own`. At a prompt's end or fork, it gains some pressure.
local function written_entry(entry, backend, own, gained)
  local words, count, pressure = own, 1, 0
  for _, holder in ipairs(entry) do
    if holder.backend.name == backend.name then
      pressure = entry.spill_pressure + (gained or 0)
    elseif count < tuning.MAX_HOLDERS then
      words, count = words .. holder.words, count + 1
    end
  end
  local forks = math.min(tuning.MAX_HOLDERS, (entry.forks or 0) + (gained and 1 or 0))
  return (pressure + forks > 0 and string.format('%.3f/%d', math.min(1, pressure), forks) or '0') .. words
end

-- Enters a backend as a holder of each of the request's hashes. `output` is the tokens that it will add, and
-- `used_up` the part of its cache's worth that the request has paid to be there.
function prefixes.remember(tx, request, prefix, backend, output, used_up)
  local hashes, entries = request.prefix_hashes, {}
  lru.use(tx, backend, request.tokens * (1 - prefix.common_share) + output, reused_parts(request, prefix, backend))
  local own = string.format(' %s %s %d', backend.name, backend.cache, backend.written)
  local unseen = written_entry(util.NONE, backend, own)
  for i = math.max(prefix.common, 1), #hashes do
    local gained = (i == prefix.deepest or i == prefix.common) and used_up + (i < #hashes and tuning.FORK_PRESSURE or 0)
    entries[#entries + 1] = hashes[i]
    entries[#entries + 1] = prefix.entries[i] and written_entry(prefix.entries[i], backend, own, gained) or unseen
  end
  recent.write(prefix.key, entries, tx.config.prefix_index_size)
end

return prefixes
